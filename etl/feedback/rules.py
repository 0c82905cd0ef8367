"""How each objective's feedback is counted, resolved from the settings and the measured delays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta

from safro.feedback_settings import Aggregation, FeedbackSettings, get_direction

DAY_S = 86_400


@dataclass(frozen=True)
class FeedbackRules:
    """The rules that examples, readouts, the match rate and `forget` share."""

    default_window_s: float
    settings: Mapping[str, FeedbackSettings] = field(default_factory=dict)  # by objective
    # Of each objective in the `feedback` table; see `etl.feedback.maturity`.
    last_mature_days: Mapping[str, date] = field(default_factory=dict)

    @property
    def objectives(self) -> list[str]:
        """The names that have settings or are in the `feedback` table, sorted."""
        return sorted({*self.settings, *self.last_mature_days})

    @property
    def custom_windows_s(self) -> dict[str, float]:
        """The windows that differ from the default one, by objective."""
        windows = {name: self.get_window_s(name) for name in self.settings}
        return {name: value for name, value in windows.items() if value != self.default_window_s}

    @property
    def max_window_s(self) -> float:
        """The window in which a row finds its request, before each objective's own applies."""
        return max([self.default_window_s, *self.custom_windows_s.values()])

    @property
    def max_lag(self) -> timedelta:
        """An upper bound on the whole days between a request's day and its feedback's."""
        return timedelta(days=math.ceil(self.max_window_s / DAY_S) + 1)

    def get_window_s(self, objective: str) -> float:
        """Return how many seconds after a request the feedback of `objective` counts."""
        days = self.settings.get(objective, FeedbackSettings()).window_days
        return days * DAY_S if days else self.default_window_s

    def get_aggregation(self, objective: str) -> Aggregation | None:
        return self.settings.get(objective, FeedbackSettings()).aggregation

    def get_direction(self, objective: str) -> int:
        return get_direction(self.settings, objective)

    def get_last_mature_day(self, objective: str) -> date:
        """Return the last day whose requests count for `objective`; date.max if all do."""
        return self.last_mature_days.get(objective, date.max)
