"""The verdict on one arm of an A/B test."""

from typing import NamedTuple

from safro.statistics.intervals import Effect
from safro.statistics.metrics import RatioMetric
from safro_pipeline.analysis.experiment.result import ExperimentVerdict
from safro_pipeline.analysis.sequential.descriptions import (
    describe_effect,
    describe_guardrail,
    describe_harm,
    describe_match_mismatch,
    describe_outliers,
)
from safro_pipeline.analysis.sequential.results import Assessment


class Trend(NamedTuple):
    """The primary metric's effects on the last `day_count` days and on those before."""

    day_count: int
    earlier: Effect | None
    recent: Effect | None


def decide_experiment_verdict(
    arm: str, assessment: Assessment, primary: RatioMetric, trend: Trend
) -> tuple[ExperimentVerdict, str]:
    """Return the verdict and its reason, which states any change of the effect and any outliers."""
    if mismatch := describe_match_mismatch(assessment):
        return "invalid", (
            f"Arm {arm} cannot be compared: {mismatch}. `safro label` prints why feedback misses."
        )
    verdict, reason = _decide_on_whole_test(arm, assessment, primary)
    if change := _describe_trend(primary, trend):
        recent = trend.recent and trend.recent.fixed_horizon
        if verdict == "better" and recent and (recent * primary.direction).low <= 0:
            verdict, reason = "inconclusive", f"The gain of arm {arm} did not last."
        reason += f" {change}"
    return verdict, " ".join([reason, *describe_outliers(assessment, f"arm {arm}", "the control")])


def _decide_on_whole_test(
    arm: str, assessment: Assessment, primary: RatioMetric
) -> tuple[ExperimentVerdict, str]:
    """Only `primary` can make an arm better."""
    if harm := describe_harm(assessment):
        return "worse", f"Arm {arm} is worse: {harm}."
    if not (effect := assessment.metrics.get(primary.name)):
        return "inconclusive", f"Too few users have a known {primary.name} to compare {arm} yet."
    change = describe_effect(primary.name, effect)
    if not effect.difference.excludes_zero:
        return "inconclusive", f"No clear effect of arm {arm}: {change}."
    if effect.difference.value * primary.direction < 0:
        return "worse", f"Arm {arm} is worse: {change}."
    if suspect_metrics := assessment.list_guardrails("suspect"):
        loss = describe_guardrail(assessment, suspect_metrics[0])
        return "inconclusive", f"Under arm {arm}, {change}, but {loss}."
    unproved = ", ".join(assessment.list_guardrails("unproved"))
    caveat = f" The guardrails of {unproved} are neither proved nor violated." if unproved else ""
    return "better", f"Arm {arm} is better: {change}.{caveat}"


def _describe_trend(primary: RatioMetric, trend: Trend) -> str | None:
    """Return a sentence if an earlier effect is shown, and has since fallen or changed its sign."""
    if not (trend.earlier and trend.recent and trend.earlier.difference.excludes_zero):
        return None
    earlier, recent = trend.earlier.fixed_horizon_bounds, trend.recent.fixed_horizon_bounds
    if not (earlier and recent):
        return None
    sign = 1 if earlier.value > 0 else -1
    if (recent * sign).high >= (earlier * sign).low:
        return None
    return (
        f"The effect {'reversed' if recent.value * sign < 0 else 'faded'}: {primary.name} changed "
        f"by {earlier.value:+.1%} at first, and by {recent.value:+.1%} in the last "
        f"{trend.day_count} days."
    )
