"""Conversions between calendar days and integers, independent of the host's time zone."""

from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

SECOND_US = 1_000_000
DAY_US = 86_400 * SECOND_US
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def get_day_start_us(day: date, timezone: str) -> int:
    """Return the instant at which `day` begins in `timezone`, in epoch microseconds."""
    midnight = datetime.combine(day, time(), ZoneInfo(timezone))
    return (midnight - _EPOCH) // timedelta(microseconds=1)


def to_day_number(day: date) -> int:
    """Return the number of days from 1970-01-01 to `day`."""
    return (day - _EPOCH.date()).days
