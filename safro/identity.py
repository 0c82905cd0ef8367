"""The definition of an id, shared by logs, feedback, assignments, `forget` and the Ranker.

An id is text, so `007` differs from `7`. A whole number has one spelling whatever type stored it:
`101`, `101.0`, `1.01E2` and `Decimal("101.000000000")` are all `101`.
"""

import re
from collections.abc import Callable, Collection
from decimal import Decimal
from functools import lru_cache, partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

# What exporters and clients write for a missing id. Compared case-insensitively.
NULL_MARKERS = (
    "null",
    "none",
    "nan",
    "<na>",
    "n/a",
    "undefined",
    "-",
    "(not set)",
    "[object Object]",
    "00000000-0000-0000-0000-000000000000",
)
DEFAULT_ANONYMOUS_IDS = (*NULL_MARKERS, "anonymous", "guest", "unknown", "0", "-1")
# Some clients, such as iOS, write a UUID in upper case. Feedback joins it in either case.
UUID_PATTERN = "[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"

_WHITESPACE = " \t\r\n"
# A hexadecimal id such as 12e3 must not match: an exponent needs a decimal point or a sign.
_FLOAT_PATTERN = (
    r"-?(?:(?:0|[1-9][0-9]*)\.0+|[0-9](?:\.[0-9]+[eE]\+?|[eE]\+)[0-9][0-9]?|0E-[0-9][0-9]?)"
)
_FLOAT = re.compile(_FLOAT_PATTERN)


def normalize_id(value: object, null_markers: Collection[str] = NULL_MARKERS) -> str | None:
    """Return the canonical text of a search or item id, or None if `value` is no id."""
    if value is None or value != value:  # NaN
        return None
    text = (decode_bytes(value) if isinstance(value, bytes) else str(value)).strip(_WHITESPACE)
    if _FLOAT.fullmatch(text) and (number := Decimal(text)) == int(number):
        text = str(int(number))
    if text in ("", "\\N") or text.lower() in _fold_markers(tuple(null_markers)):
        return None
    return text


def normalize_user_id(
    value: object, anonymous_ids: Collection[str] = DEFAULT_ANONYMOUS_IDS
) -> str | None:
    """Return the canonical text of a user id, or None if it is missing or in `anonymous_ids`."""
    return normalize_id(value, anonymous_ids)


def normalize_ids(values: pa.Array, null_markers: Collection[str] = NULL_MARKERS) -> pa.Array:
    """Return `normalize_id` of each value of an Arrow column, as a string array."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    normalize = partial(normalize_id, null_markers=tuple(null_markers))
    is_text = values.type in (pa.string(), pa.large_string(), pa.string_view())
    if not (is_text or pa.types.is_integer(values.type)):
        return map_distinct_values(values, normalize)
    texts = values.cast(pa.string())
    # Only the values that `normalize_id` could change pass through Python.
    markers = "|".join(map(re.escape, ["\\N", *_fold_markers(tuple(null_markers))]))
    pattern = rf"(?s)^(?:|\s.*|.*\s|{_FLOAT_PATTERN}|(?i:{markers}))$"
    may_change = pc.match_substring_regex(texts, pattern).fill_null(False)
    if not may_change.true_count:
        return texts
    return pc.replace_with_mask(
        texts, may_change, map_distinct_values(texts.filter(may_change), normalize)
    )


def normalize_user_ids(
    values: pa.Array, anonymous_ids: Collection[str] = DEFAULT_ANONYMOUS_IDS
) -> pa.Array:
    """Return `normalize_user_id` of each value of an Arrow column, as a string array."""
    return normalize_ids(values, anonymous_ids)


def decode_bytes(value: bytes) -> str:
    """Return `value` as UTF-8 text, or in upper-case hexadecimal if it is not valid UTF-8."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex().upper()


def map_distinct_values(values: pa.Array, convert: Callable[..., str | None]) -> pa.Array:
    """Return a string array of `convert(value)`, called once per distinct non-null value."""
    import pyarrow as pa

    if isinstance(values, pa.ExtensionArray):  # such as UUID, which has no dictionary kernel
        return pa.array([v if v is None else convert(v) for v in values.to_pylist()], pa.string())
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.string())
    encoded = values.dictionary_encode()
    converted = pa.array(map(convert, encoded.dictionary.to_pylist()), pa.string())
    return converted.take(encoded.indices)


@lru_cache(maxsize=16)
def _fold_markers(markers: tuple[str, ...]) -> frozenset[str]:
    return frozenset(marker.strip().lower() for marker in markers)
