"""The metrics of a comparison: each is a ratio of two sums over an arm's users and days."""

from collections.abc import Iterable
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
LABEL_METRICS = (
    ACTIVE_DAYS,
    RETENTION,
    RatioMetric("retained_users", "Returns per assigned user-day", "returned", "assigned_known"),
    RatioMetric("searches", "Searches per assigned user-day", "searches", "assigned"),
    REFORMULATION,
    SATISFACTION,
)

FEEDBACK_PREFIX = "feedback:"  # of a column of ArmSums that totals one objective's feedback


class FeedbackMetrics(NamedTuple):
    """The two metrics of one objective's feedback."""

    per_search: RatioMetric
    per_user: RatioMetric


def get_feedback_metrics(objective: str) -> FeedbackMetrics:
    """Return the metrics `<objective>_per_search` and `<objective>_per_user`."""
    column = FEEDBACK_PREFIX + objective
    return FeedbackMetrics(
        RatioMetric(f"{objective}_per_search", f"{objective} per search", column, "searches", True),
        RatioMetric(
            f"{objective}_per_user", f"{objective} per assigned user-day", column, "assigned", True
        ),
    )


def list_metrics(objectives: Iterable[str]) -> list[RatioMetric]:
    """Return the label metrics, followed by the feedback metrics of `objectives`."""
    return [*LABEL_METRICS, *(m for name in objectives for m in get_feedback_metrics(name))]
