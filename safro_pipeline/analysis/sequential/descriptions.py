"""The effects and the harm that a comparison of two arms shows, as text."""

from safro.statistics.intervals import Effect
from safro.statistics.metrics import ACTIVE_DAYS, get_feedback_metrics
from safro_pipeline.analysis.sequential.results import Assessment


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
