"""Thin days, and the days on which retention can be measured: an outage is not churn."""

from collections.abc import Mapping
from datetime import date, timedelta
from statistics import median

from etl.settings import LabelSettings


class Calendar:
    """Classifies days, given the number of searching users of each day that had any."""

    def __init__(
        self, user_counts: Mapping[date, int], through: date, settings: LabelSettings
    ) -> None:
        self._user_counts = user_counts
        self._through = through
        self._settings = settings

    def is_thin(self, day: date) -> bool:
        """Return whether `day` is empty, in `bad_days`, or far below its weekday's median."""
        settings, user_count = self._settings, self._user_counts.get(day, 0)
        if not user_count or day in settings.bad_days:
            return True
        weekdays = [day - timedelta(weeks=index + 1) for index in range(settings.thin_weeks)]
        counts = [self._user_counts.get(other, 0) for other in weekdays if self._is_logged(other)]
        usual_count = median(counts or [0])
        return (
            usual_count >= settings.thin_min_users
            and user_count < settings.thin_share * usual_count
        )

    def has_known_retention(self, day: date) -> bool:
        """Return whether `day` and its retention window are complete and have no thin day."""
        span = [day + timedelta(days=n) for n in range(self._settings.retention_days + 1)]
        return span[-1] <= self._through and not any(map(self.is_thin, span))

    def is_final(self, day: date) -> bool:
        """Return whether every day that the labels of `day` depend on is complete."""
        return day + timedelta(days=self._settings.horizon_days) <= self._through

    def _is_logged(self, day: date) -> bool:
        """Return whether the week up to `day` had a search.

        The empty weeks between one stray old row and the real log must not lower the median.
        """
        return any(day - timedelta(days=n) in self._user_counts for n in range(7))
