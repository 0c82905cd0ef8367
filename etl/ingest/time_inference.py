"""Inferring the pattern of times that are neither ISO 8601 nor epoch numbers."""

from collections.abc import Collection

import pyarrow as pa

from etl.ingest.time_patterns import translate_pattern
from etl.ingest.timestamps import MISSING, parse_with_regex
from safro.errors import LogFormatError

_DATE_PATTERNS = [
    *(f"yyyy{mark}M{mark}d" for mark in "/.-"),
    *(f"d{mark}M{mark}{year}" for mark in "/.-" for year in ("yyyy", "yy")),
    *(f"M{mark}d{mark}{year}" for mark in "/-" for year in ("yyyy", "yy")),
    *(f"yy{mark}M{mark}d" for mark in "/-"),
    *(f"d{mark}MMM{mark}yyyy" for mark in "-/"),
    "d-MMM-yy",
    "[E[,] ]d MMM yyyy",
    "[E[,] ]MMM d[,] yyyy",
    "yyyy'年'M'月'd'日'",
]
_CLOCK_PATTERNS = ("[,] H:mm[:ss][.S][ z]", "[,] h:mm[:ss][.S] a[ z]")
_PATTERNS = [
    *(date + clock for date in _DATE_PATTERNS for clock in _CLOCK_PATTERNS),
    "dd/MMM/yyyy:HH:mm:ss Z",
    "E MMM d HH:mm:ss[ z] yyyy",
    "yyyyMMdd'T'HHmmss[X]",
    "yyyyMMddHHmmss",
]


class AmbiguousTimeError(LogFormatError):
    """Two datetime patterns read the same text as different times."""


def infer_pattern(samples: Collection[str], timezone: str, section: str) -> str | None:
    """Return the pattern that parses the most `samples`, or None if no pattern parses any.

    Raises:
        AmbiguousTimeError: Another pattern parses as many, with different results.
    """
    texts = pa.array(sorted(samples), pa.string())
    results = {
        pattern: parse_with_regex(texts, translate_pattern(pattern), timezone).microseconds
        for pattern in _PATTERNS
    }
    best = max(results, key=lambda pattern: (results[pattern] != MISSING).sum())
    is_parsed = results[best] != MISSING
    for other, times in results.items():
        is_other_parsed = times != MISSING
        conflicts = is_parsed & is_other_parsed & (times != results[best])
        is_strict_subset = (is_parsed > is_other_parsed).any() and (
            is_parsed >= is_other_parsed
        ).all()
        if conflicts.any() and not is_strict_subset:
            raise AmbiguousTimeError(
                f"The time {texts[int(conflicts.argmax())].as_py()!r} is ambiguous: the order of "
                f'day, month and year is unknown. Set {section}.time_format="{best}" or "{other}".'
            )
    return best if is_parsed.any() else None
