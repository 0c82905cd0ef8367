"""What a comparison of two arms shows about guardrails and harm."""

from safro.statistics.metrics import ACTIVE_DAYS, get_feedback_metrics
from safro_pipeline.analysis.sequential.results import Assessment, Effect, GuardrailStatus
from training.evaluation.records import Interval


def check_guardrail(
    per_search: Effect | None, per_user: Effect | None, limit: float, max_risk: float
) -> GuardrailStatus:
    """Return the status of one objective's guardrail, whose allowed relative loss is `limit`.

    violated: the sequential bound shows a loss beyond `max_risk` per assigned user, or beyond
        `limit` per search. The latter also needs such an estimate per assigned user, because
        additional searches dilute feedback without losing any.
    suspect: the same, by the fixed-horizon bound.
    passed: the estimate per search is within `limit`, and that bound excludes `max_risk`.
    """
    if not (per_search and per_user):
        return "unproved"
    risk = max(limit, max_risk)

    def exceeds_limits(search_change: Interval | None, user_change: Interval | None) -> bool:
        if not (search_change and user_change):
            return False
        return user_change.high < -risk or max(search_change.high, user_change.value) < -limit

    if exceeds_limits(per_search.sequential_bounds, per_user.sequential_bounds):
        return "violated"
    if exceeds_limits(per_search.fixed_horizon_bounds, per_user.fixed_horizon_bounds):
        return "suspect"
    change = per_search.fixed_horizon_bounds
    return "passed" if change and change.value >= -limit and change.low > -risk else "unproved"


def describe_harm(assessment: Assessment) -> str | None:
    """Return the evidence of a fall in active days or of a violated guardrail, or None."""
    active_days = assessment.metrics.get(ACTIVE_DAYS.name)
    if active_days and active_days.difference.high < 0:
        return describe_effect(ACTIVE_DAYS.name, active_days)
    violated = assessment.list_guardrails("violated")
    return describe_guardrail(assessment, violated[0]) if violated else None


def describe_guardrail(assessment: Assessment, objective: str) -> str:
    """Return the changes in both metrics of `objective`, and its limit, as text."""
    names = (metric.name for metric in get_feedback_metrics(objective))
    changes = " and ".join(describe_effect(name, assessment.metrics[name]) for name in names)
    return f"{changes}, against a limit of -{assessment.guardrails[objective].limit:.1%}"


def describe_effect(name: str, effect: Effect) -> str:
    """Return the change in the metric `name`, relative if possible, with its interval."""
    change, spec = (effect.relative, "+.2%") if effect.relative else (effect.difference, "+.4f")
    return f"{name} changed by {change.value:{spec}} ({change.low:{spec}} to {change.high:{spec}})"
