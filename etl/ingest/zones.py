"""Time zone arithmetic on arrays of microseconds since 1970.

Arrow's kernels read only the operating system's zone database, which is often older than Python's:
with that of 2025, a search in Vancouver at 00:30 on 5 January 2027 falls on the day before.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from etl.days import DAY_US, SECOND_US

_EPOCH = datetime(1970, 1, 1)
_BUCKET_US = 900 * SECOND_US  # zones change their offset only on a quarter of an hour
_OFFSET = re.compile(
    r"(?:UTC|GMT)?([+-])(\d\d?)(?::?([0-5]\d))?(?::00)?(?: ?[A-Z]{3,5}| ?[\[(][\w /+-]+[\])])?",
    re.ASCII,
)
# Abbreviations that have one meaning. CST, IST and BST have several.
_ABBREVIATION_HOURS = (
    dict.fromkeys(("Z", "UT", "UTC", "GMT", "WET", "Z[UTC]"), 0)
    | {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
    | {"WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3}
    | {"HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13}
)


def convert_clock_to_instant(clock_us: np.ndarray, zone: str | tzinfo) -> np.ndarray:
    """Return the instants [n] at which the clocks of `zone` showed `clock_us` [n].

    A time that occurs twice or never takes the offset from before the transition.
    """
    info = ZoneInfo(zone) if isinstance(zone, str) else zone
    return clock_us - _compute_offsets(clock_us, info, info.utcoffset)


def compute_day_numbers(instant_us: np.ndarray, zone: str) -> np.ndarray:
    """Return the calendar day in `zone` of each instant [n], as int32 days since 1970."""
    info = ZoneInfo(zone)
    offsets = _compute_offsets(
        instant_us, info, lambda time: time.replace(tzinfo=UTC).astimezone(info).utcoffset()
    )
    return ((instant_us + offsets) // DAY_US).astype(np.int32)


def parse_zone(text: str, default_zone: str) -> tzinfo | None:
    """Return the zone that an offset, IANA name or abbreviation denotes, or None.

    An ambiguous abbreviation is accepted only if `default_zone` uses it.
    """
    if match := _OFFSET.fullmatch(text):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset) if int(match[2]) <= 18 else None
    for month in (1, 7):
        local_time = datetime(2025, month, 1, tzinfo=ZoneInfo(default_zone))
        if local_time.tzname() == text:
            return timezone(local_time.utcoffset() or timedelta())
    if text.upper() in _ABBREVIATION_HOURS:
        return timezone(timedelta(hours=_ABBREVIATION_HOURS[text.upper()]))
    try:
        return ZoneInfo(text.strip("[]")) if re.fullmatch(r"\[?\w+(/[\w+-]+)+\]?", text) else None
    except ZoneInfoNotFoundError, ValueError, OSError:
        return None


def _compute_offsets(
    times_us: np.ndarray, zone: tzinfo, get_offset: Callable[[datetime], timedelta | None]
) -> np.ndarray | int:
    microsecond = timedelta(microseconds=1)
    if (fixed_offset := zone.utcoffset(None)) is not None:
        return fixed_offset // microsecond
    buckets, indices = np.unique(times_us // _BUCKET_US, return_inverse=True)
    times = (_EPOCH + bucket * _BUCKET_US * microsecond for bucket in buckets.tolist())
    offsets = [(get_offset(time) or timedelta()) // microsecond for time in times]
    return np.array(offsets, np.int64)[indices]
