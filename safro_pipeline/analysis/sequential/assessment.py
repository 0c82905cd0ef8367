"""Comparing two arms on every metric and guardrail, at each daily look."""

from collections.abc import Sequence
from datetime import date

from safro.statistics.metrics import get_feedback_metrics, list_metrics
from safro.statistics.sums import ArmSums
from safro_pipeline.analysis.sequential.effects import estimate_effects
from safro_pipeline.analysis.sequential.results import Assessment, GuardrailCheck
from training.settings import GuardrailSettings


def assess_arms(
    treatment: ArmSums,
    control: ArmSums,
    days: Sequence[date],
    guardrails: GuardrailSettings,
    period_starts: Sequence[int] = (0,),
    alpha: float = 0.05,
) -> list[Assessment]:
    """Return one cumulative assessment for each of `days`; see `estimate_effects`.

    An objective has no guardrail if its limit is 1, or if its feedback in the control arm does
    not add up to a positive amount.
    """
    effects = {
        metric.name: estimate_effects(metric, treatment, control, period_starts, alpha)
        for metric in list_metrics(control.objectives)
    }
    rules = {objective: guardrails.get_rule(objective) for objective in control.objectives}
    assessments = []
    for look, day in enumerate(days):
        metrics = {name: effect for name, series in effects.items() if (effect := series[look])}
        checks = {}
        for objective, rule in rules.items():
            per_search, per_user = (metrics.get(m.name) for m in get_feedback_metrics(objective))
            if not rule.is_off and (per_search is None or per_search.control > 0):
                status = rule.check_online(per_search, per_user)
                checks[objective] = GuardrailCheck(limit=rule.limit, status=status)
        assessments.append(Assessment(day=day, metrics=metrics, guardrails=checks))
    return assessments
