"""The metrics of a comparison: each is a ratio of two sums over an arm's users and days."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple


class RatioMetric(NamedTuple):
    """A metric's key and title, and the columns of ArmSums that it divides."""

    name: str
    title: str
    numerator: str
    denominator: str
    is_heavy_tailed: bool = False
    direction: int = 1  # -1 if lower is better


ACTIVE_DAYS = RatioMetric("active_days", "Active days per assigned user-day", "active", "assigned")
RETENTION = RatioMetric("retention", "Next-day retention", "returned", "could_return")
SATISFACTION = RatioMetric("satisfaction", "Satisfaction per search", "satisfaction", "labelled")
REFORMULATION = RatioMetric(
    "reformulation", "Reformulations per search", "reformulated", "searches", direction=-1
)
SEARCHES = RatioMetric("searches", "Searches per assigned user-day", "searches", "assigned")
LABEL_METRICS = (
    ACTIVE_DAYS,
    RETENTION,
    RatioMetric("retained_users", "Returns per assigned user-day", "returned", "assigned_known"),
    SEARCHES,
    REFORMULATION,
    SATISFACTION,
)

FEEDBACK_PREFIX = "feedback:"  # of a column of ArmSums that totals one objective's feedback


class FeedbackMetrics(NamedTuple):
    """The metrics of one objective's feedback. Its columns are 0 on days that are not mature."""

    per_search: RatioMetric
    per_user: RatioMetric
    match_rate: RatioMetric
    unmatched: RatioMetric

    @property
    def amounts(self) -> tuple[RatioMetric, RatioMetric]:
        return self.per_search, self.per_user


@cache
def get_feedback_metrics(objective: str) -> FeedbackMetrics:
    """Return the metrics `<objective>_per_search`, `<objective>_per_user` and those of matching."""
    amount = FEEDBACK_PREFIX + objective
    searches, assigned, rows, matched, unmatched = (
        f"{name}:{objective}" for name in ("searches", "assigned", "rows", "matched", "unmatched")
    )
    per_search = RatioMetric(
        f"{objective}_per_search", f"{objective} per search", amount, searches, True
    )
    per_user = RatioMetric(
        f"{objective}_per_user", f"{objective} per assigned user-day", amount, assigned, True
    )
    return FeedbackMetrics(
        per_search,
        per_user,
        RatioMetric(f"{objective}_match_rate", f"{objective} match rate", matched, rows),
        RatioMetric(
            f"{objective}_unmatched", f"{objective} misses per user-day", unmatched, assigned
        ),
    )


def list_metrics(objectives: Iterable[str]) -> list[RatioMetric]:
    """Return the label metrics, followed by the feedback metrics of `objectives`."""
    return [*LABEL_METRICS, *(m for name in objectives for m in get_feedback_metrics(name))]
