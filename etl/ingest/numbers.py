"""Parsing numbers from any source type. A value that is not a number flags its row."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.ingest.arrays import (
    NESTED_VALUE,
    coalesce_arrays,
    create_lists,
    find_substring,
    flatten_lists,
    format_text,
    match_pattern,
    reduce_any,
    to_mask,
)
from etl.ingest.columns import SourceColumn
from safro.identity import map_distinct_values

# Numbers whose comma can only be a decimal mark. "1,234" is not one of them.
DECIMAL_COMMA = re.compile(
    r"[+-]?(?:(?:0|\d{4,}),\d+|\d+,(?:\d\d?|\d{4,})|\d{1,3}(?:\.\d{3})+,\d+)(?:[eE][+-]?\d+)?",
    re.ASCII,
)
_PLAIN_NUMBER = r"^-?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?$"
_POINT_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+")
_COMMA_GROUPED = re.compile(r"[+-]?\d{1,3}(,\d{3})+(\.\d*)?")
_NULL_WORDS = ("", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n", "-")
_WORD_VALUES = (
    dict.fromkeys(_NULL_WORDS, "nan")
    | dict.fromkeys(("true", "t", "yes"), "1")
    | dict.fromkeys(("false", "f", "no"), "0")
)


class NumberParser:
    """Parses the numeric fields of one batch, and records each row's first unreadable one."""

    def __init__(self, decimal_mark: str | None, row_count: int) -> None:
        self.decimal_mark = decimal_mark
        self.is_unreadable = np.zeros(row_count, bool)
        self.unreadable_paths = np.full(row_count, None, object)
        self.example: tuple[str, str] | None = None  # a path and its unreadable value

    def parse_numbers(
        self, columns: Sequence[SourceColumn], offsets: np.ndarray | None = None
    ) -> pa.Array:
        """Return a float64 array with null for NaN. `offsets` maps list elements to rows."""
        return coalesce_arrays(
            [self._parse_values(c.read_scalars(pa.float64()), c.path, offsets) for c in columns]
        )

    def parse_vectors(self, columns: Sequence[SourceColumn]) -> pa.Array:
        """Return a list array, from arrays or from text such as `[0.4, 0.6]` or `0,4;0,6`."""
        vectors = []
        for column in columns:
            if exploded := column.explode_lists():
                offsets, elements = exploded
                vectors.append(create_lists(offsets, self.parse_numbers([elements], offsets)))
                if column.is_nested or vectors[-1].null_count == 0:
                    continue
            texts = pc.utf8_trim(column.read_text(), f"[](){{}} {NESTED_VALUE}")
            separated = pc.if_else(
                match_pattern(texts, "[;|]"),
                pc.replace_substring(texts, "|", ";"),
                pc.replace_substring_regex(texts, r"[,\s]+", ";"),
            )
            offsets, parts = flatten_lists(pc.split_pattern(separated, ";"))
            parts = pc.utf8_trim(parts, "\"' ")
            vectors.append(create_lists(offsets, self._parse_values(parts, column.path, offsets)))
        return coalesce_arrays(vectors)

    def _parse_values(self, values: pa.Array, path: str, offsets: np.ndarray | None) -> pa.Array:
        dtype = values.type
        if pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_boolean(dtype):
            return replace_nan(values.cast(pa.float64(), safe=False))
        texts = values.cast(pa.string()) if pa.types.is_decimal(dtype) else format_text(values)
        if self.decimal_mark != ",":
            with suppress(pa.ArrowInvalid):
                return replace_nan(texts.cast(pa.float64()))
        is_plain = match_pattern(texts, _PLAIN_NUMBER)
        if self.decimal_mark == ",":
            is_plain = is_plain & ~find_substring(texts, ".")
        needs_respelling = ~is_plain & to_mask(texts.is_valid())
        if needs_respelling.any():
            respell = partial(_respell_number, decimal_mark=self.decimal_mark)
            respelled = map_distinct_values(texts.filter(needs_respelling), respell)
            result = pc.replace_with_mask(texts, pa.array(needs_respelling), respelled)
            self._flag_rows(needs_respelling & to_mask(result.is_null()), texts, path, offsets)
            texts = result
        return replace_nan(texts.cast(pa.float64()))

    def _flag_rows(
        self, failed: np.ndarray, texts: pa.Array, path: str, offsets: np.ndarray | None
    ) -> None:
        if failed.any():
            self.example = self.example or (path, texts[int(failed.argmax())].as_py())
            rows = failed if offsets is None else reduce_any(failed, offsets)
            self.unreadable_paths[rows & ~self.is_unreadable] = path
            self.is_unreadable |= rows


def replace_nan(numbers: pa.Array) -> pa.Array:
    """Return `numbers` with null for NaN, since exporters write one for the other."""
    is_nan = pc.is_nan(numbers)
    return pc.if_else(is_nan, None, numbers) if is_nan.true_count else numbers


def replace_decimal_comma(text: str, decimal_mark: str | None) -> str:
    """Return a number that has a decimal comma with a point, and any other text unchanged."""
    if DECIMAL_COMMA.fullmatch(text) or (
        decimal_mark == "," and re.fullmatch(r"[+-]?\d+,\d+(?:[eE][+-]?\d+)?", text)
    ):
        return text.replace(".", "").replace(",", ".")
    return text


def _respell_number(text: str, decimal_mark: str | None) -> str | None:
    """Return `text` as Arrow parses it, "nan" for a missing value, or None if it is unreadable."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"(?<=\d)[ '](?=\d{3}(?!\d))", "", text)  # 1 234 and 1'234
    if word_value := _WORD_VALUES.get(text.lower()):
        return word_value
    if decimal_mark == "," and _POINT_GROUPED.fullmatch(text):
        text = text.replace(".", "")
    elif decimal_mark == "." and _COMMA_GROUPED.fullmatch(text):
        text = text.replace(",", "")
    try:
        number = float(replace_decimal_comma(text, decimal_mark))
    except ValueError:
        return None
    return None if "_" in text else repr(number)
