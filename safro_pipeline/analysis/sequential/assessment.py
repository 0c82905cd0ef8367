"""Comparing two arms on every metric and guardrail, at each daily look."""

from collections.abc import Sequence
from datetime import date

from safro.statistics.metrics import get_feedback_metrics, list_metrics
from safro.statistics.sums import ArmSums
from safro_pipeline.analysis.sequential.effects import estimate_effects
from safro_pipeline.analysis.sequential.guardrails import check_guardrail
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
    guarded = {
        objective: get_feedback_metrics(objective)
        for objective in control.objectives
        if guardrails.get_limit(objective) < 1
    }
    assessments = []
    for look, day in enumerate(days):
        metrics = {name: effect for name, series in effects.items() if (effect := series[look])}
        checks = {}
        for objective, names in guarded.items():
            per_search, per_user = (metrics.get(metric.name) for metric in names)
            if per_search is None or per_search.control > 0:
                limit = guardrails.get_limit(objective)
                status = check_guardrail(per_search, per_user, limit, guardrails.max_risk)
                checks[objective] = GuardrailCheck(limit=limit, status=status)
        assessments.append(Assessment(day=day, metrics=metrics, guardrails=checks))
    return assessments
