"""The [feedback.NAME] settings sections, one for each objective."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from safro.settings import SettingsSection

Aggregation = Literal["sum", "max"]
MAX_WINDOW_DAYS = 90


class FeedbackSettings(SettingsSection):
    """How one objective's feedback is counted."""

    aggregation: Aggregation | None = Field(
        None,
        description="How several values for one item combine: `sum` adds distinct events, and "
        "`max` takes the largest. Required if over 1% of items have different values.",
    )
    window_days: float | None = Field(
        None,
        gt=0,
        le=MAX_WINDOW_DAYS,
        description="How many days after a search this feedback still counts. By default "
        "`input.attribution_window_s`.",
    )
    direction: Literal["increase", "decrease"] = Field(
        "increase",
        description="Which change is better. With `decrease`, a guardrail limits a rise.",
    )


def get_direction(feedback: Mapping[str, FeedbackSettings], objective: str) -> int:
    """Return 1 if more of the feedback of `objective` is better, and -1 if less is."""
    return -1 if feedback.get(objective, FeedbackSettings()).direction == "decrease" else 1
