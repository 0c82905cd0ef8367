"""Parsing timestamps: Arrow types, ISO 8601, epoch numbers and datetime patterns."""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.days import DAY_US, SECOND_US
from etl.ingest.arrays import format_text, match_pattern, to_mask
from etl.ingest.time_patterns import EPOCH_UNITS, translate_pattern
from etl.ingest.zones import convert_clock_to_instant, parse_zone
from safro.identity import map_distinct_values

MISSING = np.iinfo(np.int64).min
MIN_TIME_US = 7305 * DAY_US  # 1990-01-01
_MAX_TIME_US = 2_900_000 * DAY_US  # in 9909; later times are clamped, to keep `datetime` in range
_ISO_DATE = r"^(?P<year>\d{4})-(?P<month>\d\d?)-(?P<day>\d\d?)"
_ISO_CLOCK = (
    r"[T ](?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)? ?(?P<zone>[^\d.,:].*)?"
)
_MONTH_NAMES = pa.array(
    [
        *("january", "february", "march", "april", "may", "june", "july"),
        *("august", "september", "october", "november", "december"),
    ]
)


@dataclass(frozen=True)
class TimeFormat:
    """How to parse a time column."""

    timezone: str
    pattern: str | None = None  # `input.time_format`
    inferred_pattern: str | None = None  # for values that are neither ISO 8601 nor epoch numbers
    allows_dates: bool = False


@dataclass
class ParsedTimes:
    """Microseconds since 1970 [n]: wall-clock time where `is_clock`, and `MISSING` if unread."""

    microseconds: np.ndarray
    is_clock: np.ndarray

    @classmethod
    def create_missing(cls, row_count: int) -> ParsedTimes:
        return cls(np.full(row_count, MISSING), np.zeros(row_count, bool))

    def assign_rows(self, rows: np.ndarray, other: ParsedTimes) -> None:
        """Assign `other` to the rows that the mask `rows` selects."""
        self.microseconds[rows] = other.microseconds
        self.is_clock[rows] = other.is_clock


def parse_times(values: pa.Array, time_format: TimeFormat) -> ParsedTimes:
    """Return the time of each value. A time before 1990 is unreadable."""
    times = _parse_by_type(values, time_format)
    unread = (times.microseconds == MISSING) & to_mask(values.is_valid())
    if time_format.inferred_pattern and unread.any():
        texts = pc.utf8_trim_whitespace(format_text(values.filter(unread)))
        regex = translate_pattern(time_format.inferred_pattern)
        times.assign_rows(unread, parse_with_regex(texts, regex, time_format.timezone))
    microseconds = np.minimum(times.microseconds, _MAX_TIME_US)
    microseconds[microseconds < MIN_TIME_US] = MISSING
    return ParsedTimes(microseconds, times.is_clock & (microseconds != MISSING))


def parse_with_regex(texts: pa.Array, regex: str, default_zone: str) -> ParsedTimes:
    """Return the times that the named groups of `regex` (see `translate_pattern`) describe."""
    matches = pc.extract_regex(texts, regex)
    groups: dict[str, pa.Array] = {}
    for field, values in zip(matches.type, matches.flatten(), strict=True):
        name = field.name.partition("_")[0]
        values = pc.if_else(pc.equal(values, ""), None, values)
        groups[name] = pc.coalesce(groups[name], values) if name in groups else values
    days, is_valid_date = _compute_days(groups, len(texts))
    time_of_day, is_valid_time = _compute_time_of_day(groups, len(texts))
    is_valid = to_mask(matches.is_valid()) & is_valid_date & is_valid_time
    microseconds = np.where(is_valid, days * DAY_US + time_of_day, MISSING)
    times = ParsedTimes(microseconds, np.ones(len(texts), bool))
    if "zone" in groups:
        _apply_zones(times, groups["zone"], default_zone)
    return times


def _parse_by_type(values: pa.Array, time_format: TimeFormat) -> ParsedTimes:
    dtype, pattern = values.type, time_format.pattern
    if pa.types.is_date(dtype):
        return _convert_timestamps(values.cast(pa.date32()).cast(pa.timestamp("s")))
    if pa.types.is_timestamp(dtype):
        return _convert_timestamps(values)
    if pattern and pattern not in EPOCH_UNITS:
        texts = pc.utf8_trim_whitespace(format_text(values))
        return parse_with_regex(texts, translate_pattern(pattern), time_format.timezone)
    if pa.types.is_integer(dtype):
        return _convert_epochs(values.cast(pa.int64(), safe=False).fill_null(-1), 0, pattern)
    # Arrow formats a float with its shortest exact digits, as a text export would.
    texts = values.cast(pa.string()) if pa.types.is_floating(dtype) else format_text(values)
    if times := _cast_iso(texts):
        return times
    texts = pc.utf8_trim_whitespace(texts)
    times = ParsedTimes.create_missing(len(texts))
    is_number = match_pattern(texts, r"^\d{1,19}(?:[.,]\d{1,40})?(?:[eE]\+?[01]?\d)?$")
    if is_number.any():
        times.assign_rows(is_number, _parse_epochs(texts.filter(is_number), pattern))
    if not is_number.all():
        clock = f"(?:{_ISO_CLOCK})?" if time_format.allows_dates else _ISO_CLOCK
        others = texts.filter(~is_number)
        regex = f"{_ISO_DATE}{clock}$"
        times.assign_rows(~is_number, parse_with_regex(others, regex, time_format.timezone))
    return times


def _convert_timestamps(values: pa.Array) -> ParsedTimes:
    counts = values.view(pa.int64()).fill_null(-1).to_numpy()
    if values.type.unit == "ns":
        microseconds = counts // 1000
    else:
        scale = {"s": SECOND_US, "ms": 1000, "us": 1}[values.type.unit]
        microseconds = np.clip(counts, -1, _MAX_TIME_US // scale) * scale
    return ParsedTimes(microseconds, np.full(len(values), values.type.tz is None))


def _cast_iso(texts: pa.Array) -> ParsedTimes | None:
    """The fast path, for a batch in which every value has the same form of ISO 8601."""
    first = texts.drop_null()[:1]
    if not len(first) or pc.min(pc.binary_length(texts)).as_py() < len("2026-03-01 10:00"):
        return None
    if first[0].as_py().endswith(" UTC"):
        texts, first = (pc.replace_substring(part, " UTC", "Z") for part in (texts, first))
    for unit, zone in (("us", "UTC"), ("us", None), ("ns", "UTC"), ("ns", None)):
        try:
            first.cast(pa.timestamp(unit, zone))
            return _convert_timestamps(texts.cast(pa.timestamp(unit, zone)))
        except pa.ArrowInvalid:
            continue
    return None


def _parse_epochs(texts: pa.Array, unit: str | None) -> ParsedTimes:
    if to_mask(pc.ascii_is_decimal(texts)).all():
        return _convert_epochs(texts.cast(pa.uint64()).view(pa.int64()), 0, unit)
    texts = pc.replace_substring(texts, ",", ".")
    if (has_exponent := pc.match_substring_regex(texts, "[eE]")).true_count:
        expanded = map_distinct_values(texts.filter(has_exponent), lambda t: f"{Decimal(t):f}")
        texts = pc.replace_with_mask(texts, has_exponent, expanded)
    whole, fraction = pc.extract_regex(texts, r"^(?P<a>\d{1,19})(?P<b>\.\d+)?$").flatten()
    fraction = pc.binary_join_element_wise("0", fraction.fill_null(""), "").cast(pa.float64())
    millionths = np.floor(fraction.to_numpy() * 1e6 + 0.5).astype(np.int64)
    return _convert_epochs(whole.cast(pa.uint64()).view(pa.int64()).fill_null(-1), millionths, unit)


def _convert_epochs(whole: pa.Array, millionths: np.ndarray | int, unit: str | None) -> ParsedTimes:
    """Without a `unit`, only unambiguous magnitudes are read: 970916105432 may be a packed date."""
    counts = whole.to_numpy()
    times = ParsedTimes.create_missing(len(counts))
    for name, digits in EPOCH_UNITS.items():
        if unit in (None, name):
            minimum = 0 if unit else 10 ** (9 + digits) if digits else 10**8
            in_range = (counts >= minimum) & (counts < 9 * 10 ** (9 + digits))
            scaled = counts // 1000 if digits > 6 else counts * 10 ** (6 - digits)
            np.copyto(times.microseconds, scaled + millionths // 10**digits, where=in_range)
    return times


def _read_group(groups: dict[str, pa.Array], name: str, default: np.ndarray) -> np.ndarray:
    if name not in groups:
        return default
    values = groups[name].cast(pa.int64()).fill_null(-1).to_numpy()
    return np.where(values < 0, default, values)


def _compute_days(groups: dict[str, pa.Array], row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return days since 1970 [n], and a mask of the dates that exist."""
    ones = np.ones(row_count, np.int64)
    short_year = _read_group(groups, "year2", 70 * ones)
    year = _read_group(groups, "year", short_year + np.where(short_year < 69, 2000, 1900))
    month = _read_group(groups, "month", ones)
    if "monthname" in groups:
        names = pa.concat_arrays([_MONTH_NAMES, pc.utf8_slice_codeunits(_MONTH_NAMES, 0, 3)])
        indices = pc.index_in(pc.ascii_lower(groups["monthname"]), names).fill_null(-1).to_numpy()
        named_month = np.where(indices < 0, 0, indices % 12 + 1)
        month = np.where(to_mask(groups["monthname"].is_valid()), named_month, month)
    day = _read_group(groups, "dayofyear", _read_group(groups, "day", ones))
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    period = np.timedelta64(12 if "dayofyear" in groups else 1, "M")
    start, end = ((m.astype("datetime64[D]").astype(np.int64)) for m in (months, months + period))
    return start + day - 1, (month >= 1) & (month <= 12) & (day >= 1) & (start + day <= end)


def _compute_time_of_day(
    groups: dict[str, pa.Array], row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return microseconds since midnight [n], and a mask of the times that exist."""
    zeros = np.zeros(row_count, np.int64)
    hour12, hour24, minute, second = (
        _read_group(groups, name, zeros) for name in ("hour12", "hour24", "minute", "second")
    )
    is_pm = zeros
    if "meridiem" in groups:
        is_pm = to_mask(pc.starts_with(groups["meridiem"], "p", ignore_case=True))
    hour = _read_group(groups, "hour", hour24 % 24 + hour12 % 12 + 12 * is_pm)
    microseconds = ((hour * 60 + minute) * 60 + second) * SECOND_US
    if "fraction" in groups:
        digits = pc.utf8_slice_codeunits(pc.utf8_rpad(groups["fraction"], 6, "0"), 0, 6)
        microseconds += digits.cast(pa.int64()).fill_null(0).to_numpy()
    is_valid = (hour < 24) & (hour12 <= 12) & (hour24 <= 24) & (minute < 60) & (second <= 60)
    return microseconds, is_valid


def _apply_zones(times: ParsedTimes, zone_texts: pa.Array, default_zone: str) -> None:
    encoded = zone_texts.dictionary_encode()
    indices = encoded.indices.fill_null(-1).to_numpy()
    is_readable = times.microseconds >= 0
    for index, text in enumerate(encoded.dictionary.to_pylist()):
        rows = (indices == index) & is_readable
        zone = parse_zone(text, default_zone)
        clock_us = np.minimum(times.microseconds[rows], _MAX_TIME_US)
        times.microseconds[rows] = convert_clock_to_instant(clock_us, zone) if zone else MISSING
    times.is_clock = indices < 0
