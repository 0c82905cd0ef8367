"""Per-day metrics of a lake, in which an upstream fault shows as drift."""

import math
from collections.abc import Iterator, Mapping
from datetime import date
from typing import NamedTuple

from etl.jobs.metrics.day_totals import DayTotals
from safro.lake.manifest import Manifest


class DailyMetric(NamedTuple):
    name: str
    day: date
    value: float
    standard_error: float


def compute_daily_metrics(
    manifest: Manifest, totals: Mapping[date, DayTotals]
) -> Iterator[DailyMetric]:
    """Yield the volumes, the rates and the score moments of each day in `totals`."""
    for day, day_totals in totals.items():
        yield from _compute_count_metrics(manifest, day, day_totals)
        yield from _compute_score_metrics(manifest, day, day_totals)


def _compute_count_metrics(
    manifest: Manifest, day: date, totals: DayTotals
) -> Iterator[DailyMetric]:
    stats = manifest.days[day]
    human_searches = stats.searches - stats.automated
    ratios = {
        "reject_share": (totals.rejected_rows, manifest.event_days[day] + totals.rejected_rows),
        "reformulation_rate": (stats.reformulated, human_searches),
        "retention_rate": (stats.retained, stats.labelled),
        "feedback_match_rate": (totals.matched_feedback_rows, totals.feedback_rows),
    }
    for name, (numerator, denominator) in ratios.items():
        if denominator:
            smoothed = (numerator + 0.5) / (denominator + 1)
            variance = smoothed * (1 - smoothed) / min(denominator, stats.users)
            yield DailyMetric(name, day, numerator / denominator, math.sqrt(variance))
    for name, volume in (("users", stats.users), ("searches", human_searches)):
        yield DailyMetric(name, day, volume, volume / math.sqrt(stats.users))


def _compute_score_metrics(
    manifest: Manifest, day: date, totals: DayTotals
) -> Iterator[DailyMetric]:
    """Yield the mean and standard deviation of asinh(score), by objective.

    Both are 0 on a day with no finite score, so a score that disappears shows as drift.
    """
    for objective, (count, *sums) in totals.score_moments.items():
        mean, mean_square = (value / max(count, 1) for value in sums)
        deviation = math.sqrt(max(mean_square - mean**2, 0))
        standard_error = deviation / math.sqrt(manifest.days[day].users)
        yield DailyMetric(f"mean_score_{objective}", day, mean, standard_error)
        yield DailyMetric(f"spread_of_score_{objective}", day, deviation, standard_error)
