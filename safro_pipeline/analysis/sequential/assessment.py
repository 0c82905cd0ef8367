"""Comparing two arms on every metric and guardrail, at each daily look."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date

from safro.feedback_settings import get_direction
from safro.statistics.guardrails import GuardrailRule
from safro.statistics.intervals import Effect
from safro.statistics.metrics import RatioMetric, get_feedback_metrics
from safro.statistics.sums import ArmSums
from safro_pipeline.analysis.sequential.effects import estimate_effects
from safro_pipeline.analysis.sequential.results import Assessment, GuardrailCheck
from safro_pipeline.settings import Settings


def get_guardrail_rules(settings: Settings, objectives: Iterable[str]) -> dict[str, GuardrailRule]:
    """Return the rule of each of `objectives`, with its direction."""
    return {
        name: settings.guardrails.get_rule(name, get_direction(settings.feedback, name))
        for name in objectives
    }


def assess_arms(
    treatment: ArmSums,
    control: ArmSums,
    days: Sequence[date],
    rules: Mapping[str, GuardrailRule],
    period_starts: Sequence[int] = (0,),
    alpha: float = 0.05,
) -> list[Assessment]:
    """Return one cumulative assessment for each of `days`; see `estimate_effects`.

    `rules` has each objective's rule. One that is off has metrics, but no guardrail.
    """

    def estimate_known_effects(metric: RatioMetric) -> list[Effect | None]:
        """Labels and feedback lag behind the log. Every look keeps the last one's lag, so its
        result stays the same when it is computed again on a later day."""
        lag = len(days) - 1 - max(control.list_known_days(metric), default=-1)
        if lag == len(days):
            return [None] * lag
        known_days = slice(len(days) - lag)
        arms = treatment.select_days(known_days), control.select_days(known_days)
        return [*[None] * lag, *estimate_effects(metric, *arms, period_starts, alpha)]

    effects = {metric.name: estimate_known_effects(metric) for metric in control.metrics}
    assessments = []
    for look, day in enumerate(days):
        metrics = {name: effect for name, series in effects.items() if (effect := series[look])}
        checks = {}
        for objective, rule in rules.items():
            if not rule.is_off:
                amounts = get_feedback_metrics(objective).amounts
                status = rule.check_online(*(metrics.get(metric.name) for metric in amounts))
                checks[objective] = GuardrailCheck(**rule._asdict(), status=status)
        assessments.append(Assessment(day=day, metrics=metrics, guardrails=checks))
    return assessments
