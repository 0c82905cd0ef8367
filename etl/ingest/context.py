"""The stored spelling of context names and values, equal for every file format."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from etl.ingest.arrays import NESTED_VALUE, coalesce_arrays, find_substring
from etl.ingest.columns import SourceColumn
from etl.ingest.fields import FieldResolver
from etl.ingest.numbers import replace_decimal_comma
from safro.context import normalize_context_value
from safro.identity import map_distinct_values


def extract_context(fields: FieldResolver, decimal_mark: str | None) -> dict[str, pa.Array]:
    """Return a string array [n] for each `context_<name>` field."""
    columns_by_name = fields.find_prefixed_columns("context", format_context_name)
    return {
        name: coalesce_arrays([_read_values(column, decimal_mark) for column in columns])
        for name, columns in columns_by_name.items()
        if name
    }


def format_context_name(name: str) -> str:
    """Return `App.Version` as `app_version`."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def format_context_value(raw: Any) -> str | None:
    """Return the text of `normalize_context_value(raw)`, or None if the value is missing."""
    if isinstance(raw, str) and raw.strip().isdecimal():
        return raw.strip()  # keeps leading zeros, and every digit of a long number
    value = normalize_context_value(raw)
    return (value or None) if isinstance(value, str) else repr(value + 0.0).removesuffix(".0")


def _read_values(column: SourceColumn, decimal_mark: str | None) -> pa.Array:
    texts = column.read_text()
    values = map_distinct_values(
        texts, lambda text: format_context_value(replace_decimal_comma(text.strip(), decimal_mark))
    )
    if not (is_nested := find_substring(texts, NESTED_VALUE)).any():
        return values
    lists = map(_format_list, column.take_rows(is_nested.nonzero()[0]).read_objects())
    return pc.replace_with_mask(values, pa.array(is_nested), pa.array(lists, pa.string()))


def _format_list(value: Any) -> str | None:
    """A list is one category. The fields of an object are context fields of their own."""
    try:
        return format_context_value(value) if isinstance(value, list) and value else None
    except RecursionError:
        return None
