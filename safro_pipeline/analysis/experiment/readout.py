"""From the sums of an experiment's arms to each arm's effects and verdict."""

from collections.abc import Mapping, Sequence
from datetime import date

from safro.errors import SettingsError
from safro.statistics.estimate import Estimate
from safro.statistics.guardrails import GuardrailRule
from safro.statistics.intervals import Effect, Interval
from safro.statistics.metrics import RETENTION, RatioMetric, get_feedback_metrics
from safro.statistics.sums import ArmSums
from safro_pipeline.analysis.experiment.result import (
    LAST_DAYS,
    WATCH_TIME,
    ArmComparison,
    SampleRatio,
)
from safro_pipeline.analysis.experiment.settings import ExperimentSettings
from safro_pipeline.analysis.experiment.verdict import Trend, decide_experiment_verdict
from safro_pipeline.analysis.sequential.assessment import assess_arms
from safro_pipeline.analysis.sequential.effects import MIN_BUCKETS, estimate_effects

_ALPHA = 0.05  # shared equally by the arms that are compared with the control


def compare_with_control(
    arm: str,
    treatment: ArmSums,
    control: ArmSums,
    days: Sequence[date],
    sample_ratio: SampleRatio,
    settings: ExperimentSettings,
    rules: Mapping[str, GuardrailRule],
) -> ArmComparison:
    """Return the comparison of `arm`, whose sums over `days` are `treatment`, with the control."""
    alpha = _ALPHA / (len(sample_ratio.users) - 1)
    watch_time = get_feedback_metrics(settings.watch_time).per_user.name

    def estimate_effect(metric: RatioMetric, indices: list[int]) -> Effect | None:
        arms = treatment.select_days(indices), control.select_days(indices)
        return estimate_effects(metric, *arms, alpha=alpha)[-1] if indices else None

    def add_watch_time(effects: dict[str, Effect]) -> dict[str, Effect]:
        return effects | ({WATCH_TIME: effects[watch_time]} if watch_time in effects else {})

    primary_name = watch_time if settings.primary_metric == WATCH_TIME else settings.primary_metric
    primary = _get_primary_metric(primary_name, control, rules)
    assessment = assess_arms(treatment, control, days, rules, alpha=alpha)[-1]
    known_days = control.list_known_days(primary)
    recent_count = min(LAST_DAYS, len(known_days) // 2)
    parts = known_days[:-recent_count], known_days[-recent_count:]
    trend = Trend(recent_count, *(estimate_effect(primary, part) for part in parts))
    verdict, reason = decide_experiment_verdict(arm, assessment, primary, trend)
    if cause := _find_assignment_problem(arm, sample_ratio, control):
        verdict, reason = "invalid", cause
    last_days = {
        metric.name: effect
        for metric in control.metrics
        if len(indices := control.list_known_days(metric)) > LAST_DAYS
        and (effect := estimate_effect(metric, indices[-LAST_DAYS:]))
    }
    return ArmComparison(
        arm=arm,
        verdict=verdict,
        reason=reason,
        metrics=add_watch_time(assessment.metrics),
        last_days=add_watch_time(last_days),
        retention_gap={
            days[index]: gap
            for index in control.list_known_days(RETENTION)
            if (gap := _estimate_retention_gap(treatment, control, index))
        },
        guardrails=assessment.guardrails,
    )


def _get_primary_metric(
    name: str, sums: ArmSums, rules: Mapping[str, GuardrailRule]
) -> RatioMetric:
    metrics = {metric.name: metric for metric in sums.metrics}
    if name not in metrics:
        raise SettingsError(
            f"experiment.primary_metric={name!r} is not a metric of this experiment. The metrics "
            f"are: {', '.join(metrics)}."
        )
    for objective, rule in rules.items():
        if metrics[name] in get_feedback_metrics(objective).amounts:
            return metrics[name]._replace(direction=rule.direction)
    return metrics[name]


def _find_assignment_problem(arm: str, sample_ratio: SampleRatio, control: ArmSums) -> str | None:
    if sample_ratio.mismatch:
        return (
            "The arms' sizes do not fit the split, so no result of the A/B test can be trusted. "
            "Find the lost users, or name the intended split of the whole test with `--split`."
        )
    if not control.current["assigned"].any():
        return (
            f"Arm {arm} and the control gained their users in different exposure periods, so they "
            "cannot be compared. Check exposed_at."
        )
    return None


def _estimate_retention_gap(treatment: ArmSums, control: ArmSums, index: int) -> Interval | None:
    treated, untreated = (
        Estimate.from_ratio(sums[RETENTION.numerator][index], sums[RETENTION.denominator][index])
        for sums in (treatment.current, control.current)
    )
    gap = treated - untreated
    return gap.compute_interval() if gap.cluster_count >= MIN_BUCKETS else None
