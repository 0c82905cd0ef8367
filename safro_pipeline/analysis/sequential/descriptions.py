"""The effects and the harm that a comparison of two arms shows, as text."""

from safro.statistics.intervals import Effect
from safro.statistics.metrics import ACTIVE_DAYS, SEARCHES, get_feedback_metrics
from safro_pipeline.analysis.sequential.results import Assessment

_MIN_MATCH_RATE_GAP = 0.01  # a smaller one biases an amount by less than the default limit


def describe_harm(assessment: Assessment) -> str | None:
    """Return the evidence of a fall in active days or of a violated guardrail, or None."""
    active_days = assessment.metrics.get(ACTIVE_DAYS.name)
    if active_days and active_days.difference.high < 0:
        return describe_effect(ACTIVE_DAYS.name, active_days)
    violated = assessment.list_guardrails("violated")
    return describe_guardrail(assessment, violated[0]) if violated else None


def describe_guardrail(assessment: Assessment, objective: str) -> str:
    """Return the changes in both metrics of `objective`, and its limit, as text."""
    names = (metric.name for metric in get_feedback_metrics(objective).amounts)
    changes = " and ".join(describe_effect(name, assessment.metrics[name]) for name in names)
    check = assessment.guardrails[objective]
    return f"{changes}, against a limit of {-check.direction * check.limit:+.1%}"


def describe_match_mismatch(assessment: Assessment) -> str | None:
    """Return the evidence that one arm's feedback fails to join its searches more often, or None.

    The misses per user must differ too: a real rise in matched feedback also raises the rate.
    """
    for objective in assessment.objectives:
        metrics = get_feedback_metrics(objective)
        rate, misses = map(
            assessment.metrics.get, (metrics.match_rate.name, metrics.unmatched.name)
        )
        if (
            rate
            and misses
            and rate.difference.excludes_zero
            and abs(rate.difference.value) > _MIN_MATCH_RATE_GAP
            and misses.fixed_horizon
            and (misses.fixed_horizon * rate.difference.value).high < 0
        ):
            return (
                f"the match rate of {objective} is {rate.treatment:.1%}, and {rate.control:.1%} in "
                "the control"
            )
    return None


def describe_outliers(assessment: Assessment, treatment: str, control: str) -> list[str]:
    """Return a sentence for each total in which the arm `treatment` or `control` has outliers."""
    metrics = {name: get_feedback_metrics(name).per_user for name in assessment.objectives}
    return [
        f"Outliers have a share of {share:.0%} of the {name} in {arm}, and are left out of the "
        "intervals."
        for name, metric in ({"searches": SEARCHES} | metrics).items()
        if (effect := assessment.metrics.get(metric.name))
        for arm, share in zip((treatment, control), effect.outlier_shares, strict=True)
        if share
    ]


def describe_effect(name: str, effect: Effect) -> str:
    """Return the change in the metric `name`, relative if possible, with its interval."""
    change, spec = (effect.relative, "+.2%") if effect.relative else (effect.difference, "+.4f")
    return f"{name} changed by {change.value:{spec}} ({change.low:{spec}} to {change.high:{spec}})"
