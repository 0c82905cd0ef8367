"""Drift detection: whether the newest day's metrics lie within the range of their history."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import date
from statistics import median

from etl.jobs.metrics.daily_metrics import DailyMetric
from expectations.settings import QualitySettings
from expectations.suites import Range, Suite, build_range_suite

# The metrics that a change of the served model can move.
BEHAVIOUR_METRICS = ("reformulation_rate", "retention_rate")

_MAD_TO_STANDARD_DEVIATION = 1.4826
_VOLUME_METRICS = ("users", "searches")
_MIN_VOLUME_CHANGE = 0.5  # a weekend or a holiday moves a volume far more than a rate
_MIN_RATE_CHANGE = 0.01  # a rate near 0 can double by chance


def build_drift_suite(
    metrics: Iterable[DailyMetric],
    newest_is_thin: bool,
    settings: QualitySettings,
    model_change_days: Collection[date] = (),
) -> Suite:
    """Return the suite that checks each metric's newest value; for retention, an earlier day's.

    The history of BEHAVIOUR_METRICS restarts after each of `model_change_days`.
    """
    ranges = {"is_not_thin": Range(float(newest_is_thin), 0, 0)}
    series = defaultdict(list)
    for metric in sorted(metrics):
        series[metric.name].append(metric)
    for name, (*history, newest) in series.items():
        if name in BEHAVIOUR_METRICS:
            changes = [day for day in model_change_days if day <= newest.day]
            history = [metric for metric in history if metric.day > max(changes, default=date.min)]
        if len(history) >= settings.min_history_days:
            low, high = compute_usual_range(history, newest, settings)
            ranges[f"{name}_is_usual"] = Range(newest.value, low, high)
    return build_range_suite("newest_day", ranges)


def compute_usual_range(
    history: Sequence[DailyMetric], newest: DailyMetric, settings: QualitySettings
) -> tuple[float, float]:
    """Return bounds around both the median of all days and the median of `newest`'s weekday."""
    centre = median(metric.value for metric in history)
    same_weekday = [m.value for m in history if m.day.weekday() == newest.day.weekday()]
    centres = [centre, median(same_weekday or [centre])]
    deviation = max(
        _MAD_TO_STANDARD_DEVIATION * median(abs(metric.value - centre) for metric in history),
        median(metric.standard_error for metric in history),
    )
    min_change = _MIN_VOLUME_CHANGE if newest.name in _VOLUME_METRICS else settings.min_change
    margin = max(
        settings.max_deviations * deviation,
        abs(centre) * min_change,
        _MIN_RATE_CHANGE if newest.name.endswith(("_share", "_rate")) else 0,
    )
    return min(centres) - margin, max(centres) + margin
