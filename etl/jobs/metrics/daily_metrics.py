"""Per-day metrics of a lake, in which an upstream fault shows as drift."""

import math
from collections.abc import Collection, Iterator, Mapping
from datetime import date
from typing import NamedTuple

from etl.jobs.metrics.day_totals import DayTotals
from safro.lake.manifest import Manifest


class DailyMetric(NamedTuple):
    name: str
    day: date
    value: float
    standard_error: float
    score: str | None = None  # the name of the score that it describes
    is_critical: bool = True  # whether its drift fails a check


def compute_daily_metrics(
    manifest: Manifest, totals: Mapping[date, DayTotals], unused_scores: Collection[str] = ()
) -> Iterator[DailyMetric]:
    """Yield the volumes, the rates and the score moments of each day in `totals`.

    No policy reads `unused_scores`, so their drift is not critical, and they may disappear.
    """
    for day, day_totals in totals.items():
        yield from _compute_count_metrics(manifest, day, day_totals)
    for score in manifest.objectives if totals else ():
        is_used = score not in unused_scores
        if is_used or totals[max(totals)].score_moments[score][0]:
            yield from _compute_score_metrics(manifest, totals, score, is_used)


def _compute_count_metrics(
    manifest: Manifest, day: date, totals: DayTotals
) -> Iterator[DailyMetric]:
    stats, feedback = manifest.days[day], manifest.get_feedback_day(day)
    human_searches = stats.searches - stats.automated
    ratios = {
        "reject_share": (totals.rejected_rows, manifest.event_days[day] + totals.rejected_rows),
        "reformulation_rate": (stats.reformulated, human_searches),
        "retention_rate": (stats.retained, stats.labelled),
        "feedback_match_rate": (feedback.matched_rows, feedback.rows),
    }
    for name, (numerator, denominator) in ratios.items():
        if denominator:
            smoothed = (numerator + 0.5) / (denominator + 1)
            variance = smoothed * (1 - smoothed) / min(denominator, stats.users)
            yield DailyMetric(name, day, numerator / denominator, math.sqrt(variance))
    for name, volume in (("users", stats.users), ("searches", human_searches)):
        yield DailyMetric(name, day, volume, volume / math.sqrt(stats.users))


def _compute_score_metrics(
    manifest: Manifest, totals: Mapping[date, DayTotals], score: str, is_critical: bool
) -> Iterator[DailyMetric]:
    """Yield the mean and standard deviation of asinh(`score`), on the days of its current scale.

    Both are 0 if the newest day has no finite value, so a score that disappears shows as drift.
    An earlier day with none is left out, so a score that appears does not.
    """
    for day, day_totals in totals.items():
        count, *sums = day_totals.score_moments[score]
        if day > manifest.get_rescaling_day([score]) and (count or day == max(totals)):
            mean, mean_square = (value / max(count, 1) for value in sums)
            deviation = math.sqrt(max(mean_square - mean**2, 0))
            error = deviation / math.sqrt(manifest.days[day].users)
            yield DailyMetric(f"mean_score_{score}", day, mean, error, score, is_critical)
            yield DailyMetric(f"spread_of_score_{score}", day, deviation, error, score, is_critical)
