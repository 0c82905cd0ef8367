"""The days that a run must read and relabel, so that nightly runs equal a backfill."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta

from etl.days import SECOND_US, get_day_start_us
from etl.settings import LabelSettings
from safro.lake.manifest import DayStats

_BEFORE_ANY_EVENT = date(1900, 1, 1)


@dataclass(frozen=True)
class LabelWindow:
    """The first day of each range that a run reads or writes. All ranges end at `through`."""

    history_from: date  # the times of stored searches are read, for baselines
    searches_from: date  # stored searches are read instead of their events
    labels_from: date  # `labels` is rewritten
    events_from: date  # events are read, and `searches` and `user_days` are rewritten
    through: date

    @classmethod
    def cover_from(cls, through: date, first_day: date = _BEFORE_ANY_EVENT) -> LabelWindow:
        """Return the window that labels from `first_day` on and reads nothing before it."""
        return cls(first_day, first_day, first_day, first_day, through)

    @property
    def is_empty(self) -> bool:
        """Whether the window contains no day."""
        return self.labels_from > self.through


def find_label_window(
    changed_day: date | None,
    through: date,
    days: Mapping[date, DayStats],
    settings: LabelSettings,
    timezone: str,
) -> LabelWindow:
    """Return the smallest window that contains every label which the change can affect.

    `changed_day` is the first day whose events, activity or completeness changed, if any, and
    `days` are the published totals.
    """
    if changed_day is None or changed_day > through:
        return LabelWindow.cover_from(through, through + timedelta(days=1))
    # A new request can turn the previous one into a keystroke, and repeat or reformulate the
    # search before that, however long ago that search's chain of repeats began.
    lookback_s = settings.keystroke_s + max(settings.repeat_s, settings.reformulation_s)
    affected_us = get_day_start_us(changed_day, timezone) - round(lookback_s * SECOND_US)
    events_from = _find_first_open_day(affected_us, days, changed_day)
    labels_from = events_from - timedelta(days=settings.horizon_days)
    searches_from = _find_first_open_day(get_day_start_us(events_from, timezone), days, labels_from)
    history_from = labels_from - timedelta(days=settings.baseline_days)
    return LabelWindow(history_from, searches_from, labels_from, events_from, through)


def _find_first_open_day(instant_us: int, days: Mapping[date, DayStats], latest: date) -> date:
    """Return the first day with a search that lasts until `instant_us`, or `latest` if earlier."""
    return min([latest, *(d for d, stats in days.items() if stats.last_request_us >= instant_us)])
