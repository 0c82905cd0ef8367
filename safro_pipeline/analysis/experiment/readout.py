"""From the sums of an experiment's arms to each arm's effects and verdict."""

from collections.abc import Sequence
from datetime import date

import numpy as np

from safro.errors import SettingsError
from safro.statistics.estimate import Estimate
from safro.statistics.intervals import Effect, Interval
from safro.statistics.metrics import (
    RETENTION,
    RatioMetric,
    get_feedback_metrics,
    list_metrics,
)
from safro.statistics.sums import ArmSums
from safro_pipeline.analysis.experiment.result import (
    LAST_DAYS,
    WATCH_TIME,
    ArmComparison,
    ExperimentVerdict,
    SampleRatio,
)
from safro_pipeline.analysis.experiment.settings import ExperimentSettings
from safro_pipeline.analysis.sequential.assessment import assess_arms
from safro_pipeline.analysis.sequential.descriptions import (
    describe_effect,
    describe_guardrail,
    describe_harm,
)
from safro_pipeline.analysis.sequential.effects import MIN_BUCKETS
from safro_pipeline.analysis.sequential.results import Assessment
from training.settings import GuardrailSettings

_ALPHA = 0.05  # shared equally by the arms that are compared with the control


def compare_with_control(
    arm: str,
    treatment: ArmSums,
    control: ArmSums,
    days: Sequence[date],
    sample_ratio: SampleRatio,
    settings: ExperimentSettings,
    guardrails: GuardrailSettings,
) -> ArmComparison:
    """Return the comparison of `arm`, whose sums over `days` are `treatment`, with the control."""
    alpha = _ALPHA / (len(sample_ratio.users) - 1)
    watch_time = get_feedback_metrics(settings.watch_time).per_user

    def assess_days(rows: slice) -> Assessment:
        arms = treatment.select_days(rows), control.select_days(rows)
        return assess_arms(*arms, days[rows], guardrails, alpha=alpha)[-1]

    def get_effects(assessment: Assessment) -> dict[str, Effect]:
        effect = assessment.metrics.get(watch_time.name)
        return assessment.metrics | ({WATCH_TIME: effect} if effect else {})

    metrics = {metric.name: metric for metric in list_metrics(control.objectives)}
    primary_name = watch_time.name if settings.primary_metric == WATCH_TIME else None
    if not (primary := metrics.get(primary_name or settings.primary_metric)):
        raise SettingsError(
            f"experiment.primary_metric={settings.primary_metric!r} is not a metric of this "
            f"experiment. The metrics are: {', '.join(metrics)}."
        )
    assessment, last_days = assess_days(slice(None)), {}
    labelled = np.flatnonzero(control.current["assigned_known"].any(axis=1)).tolist()
    if len(labelled) > LAST_DAYS:
        last_days = get_effects(assess_days(slice(labelled[-LAST_DAYS], labelled[-1] + 1)))
    gaps = {days[index]: _estimate_retention_gap(treatment, control, index) for index in labelled}
    verdict, reason = decide_experiment_verdict(arm, assessment, primary, sample_ratio.mismatch)
    return ArmComparison(
        arm=arm,
        verdict=verdict,
        reason=reason,
        metrics=get_effects(assessment),
        last_days=last_days,
        retention_gap={day: gap for day, gap in gaps.items() if gap},
        guardrails=assessment.guardrails,
    )


def decide_experiment_verdict(
    arm: str, assessment: Assessment, primary: RatioMetric, is_mismatch: bool
) -> tuple[ExperimentVerdict, str]:
    """Return the verdict and its reason. Only `primary` can make an arm better."""
    if is_mismatch:
        return "invalid", (
            "The arms' sizes do not fit the split, so no result of the A/B test can be trusted. "
            "Find the lost users, or name the intended split with `--split`."
        )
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


def _estimate_retention_gap(treatment: ArmSums, control: ArmSums, index: int) -> Interval | None:
    treated, untreated = (
        Estimate.from_ratio(sums[RETENTION.numerator][index], sums[RETENTION.denominator][index])
        for sums in (treatment.current, control.current)
    )
    gap = treated - untreated
    return gap.compute_interval() if gap.cluster_count >= MIN_BUCKETS else None
