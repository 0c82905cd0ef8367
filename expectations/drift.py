"""Drift detection: whether the newest day's metrics lie within the range of their history."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import date
from statistics import median

import great_expectations.expectations as gxe
import pyarrow as pa
from great_expectations import ExpectationSuite
from great_expectations.expectations.metadata_types import FailureSeverity

from etl.jobs.metrics.daily_metrics import DailyMetric
from expectations.results import ExpectationResult
from expectations.settings import QualitySettings
from expectations.suites import Expectations, build_suite

# The metrics that a change of the served model can move.
BEHAVIOUR_METRICS = ("reformulation_rate", "retention_rate")

_NAME_SUFFIX = "_is_usual"
_MAD_TO_STANDARD_DEVIATION = 1.4826
_VOLUME_METRICS = ("users", "searches")
_MIN_VOLUME_CHANGE = 0.5  # a weekend or a holiday moves a volume far more than a rate
_MIN_RATE_CHANGE = 0.01  # a rate near 0 can double by chance


def build_drift_suite(
    metrics: Iterable[DailyMetric],
    newest_is_thin: bool,
    settings: QualitySettings,
    model_change_days: Collection[date] = (),
) -> tuple[ExpectationSuite, pa.Table]:
    """Return the drift suite, and one row of each metric's newest value.

    For retention that is an earlier day's. The history of BEHAVIOUR_METRICS restarts after each
    of `model_change_days`.
    """
    row: dict[str, float] = {"is_thin": newest_is_thin}
    expectations: Expectations = {
        "is_not_thin": gxe.ExpectColumnValuesToBeInSet(
            column="is_thin", value_set=[False], description="The newest day must not be thin."
        )
    }
    series = defaultdict(list)
    for metric in sorted(metrics):
        series[metric.name].append(metric)
    for name, (*history, newest) in series.items():
        if name in BEHAVIOUR_METRICS:
            changes = [day for day in model_change_days if day <= newest.day]
            history = [metric for metric in history if metric.day > max(changes, default=date.min)]
        if len(history) >= settings.min_history_days:
            low, high = compute_usual_range(history, newest, settings)
            row[name] = newest.value
            expectations[name + _NAME_SUFFIX] = gxe.ExpectColumnMaxToBeBetween(
                column=name,
                min_value=low,
                max_value=high,
                severity=FailureSeverity("critical" if newest.is_critical else "warning"),
                description=f"The value of {newest.day} must be from {low:,.6g} to {high:,.6g}.",
            )
    return build_suite("newest_day", expectations), pa.Table.from_pylist([row])


def find_drifted_scores(
    metrics: Collection[DailyMetric], results: Iterable[ExpectationResult]
) -> dict[str, date]:
    """Return each score that has drifted, with the day since which it has had its newest level."""
    days: dict[str, date] = {}
    for result in (result for result in results if not result.success):
        if series := sorted(m for m in metrics if m.score and m.name + _NAME_SUFFIX == result.name):
            newest, low, high = series[-1], result.min_value, result.max_value
            assert newest.score and low is not None and high is not None
            day = newest.day
            for metric in reversed(series):
                if low <= metric.value <= high or abs(metric.value - newest.value) > high - low:
                    break
                day = metric.day
            days[newest.score] = max(day, days.get(newest.score, day))
    return days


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
