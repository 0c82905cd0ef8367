"""Restating rows that a format 1 lake stored, so that they equal the same input parsed today."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from etl.ingest.arrays import coalesce_arrays, create_lists, create_map, flatten_lists
from etl.ingest.context import format_context_name, format_context_value
from etl.ingest.numbers import replace_nan
from etl.ingest.row_hash import complete_rows
from etl.schemas import Table
from safro.identity import map_distinct_values, normalize_ids

_ID_AND_NUMBER_COLUMNS = {
    *("search_id", "item_id", "item_ids"),
    *("weights", "propensity", "scores", "feedback"),
}


def normalize_stored_rows(table: Table, rows: pa.Table, anonymous_ids: Collection[str]) -> pa.Table:
    """Return `rows` in `table.arrow_schema`, with normalized values and a recomputed `row_hash`.

    No row is dropped: a placeholder `user_id` becomes null, and two rows may become equal.
    """
    columns = {}
    for field in table.arrow_schema:
        if field.name not in rows.column_names:
            continue
        values = rows[field.name].cast(field.type).combine_chunks()
        if field.name == "user_id":
            values = normalize_ids(values, anonymous_ids)
        elif field.name == "context":
            values = _normalize_context(values)
        elif field.name in _ID_AND_NUMBER_COLUMNS:
            values = _normalize_values(values)
        columns[field.name] = values
    return complete_rows(table, pa.table(columns))


def _normalize_values(values: pa.Array) -> pa.Array:
    """Normalize ids and numbers, also within lists and maps."""
    if pa.types.is_map(values.type):
        entries = {key: _normalize_values(items) for key, items in _split_map(values).items()}
        return create_map(entries) if entries else values
    if pa.types.is_list(values.type):
        offsets, elements = flatten_lists(values)
        return create_lists(offsets, _normalize_values(elements))
    return replace_nan(values) if pa.types.is_floating(values.type) else normalize_ids(values)


def _normalize_context(context: pa.Array) -> pa.Array:
    alternatives: dict[str, list[pa.Array]] = {}
    for name, texts in _split_map(context).items():
        values = map_distinct_values(texts, format_context_value)
        alternatives.setdefault(format_context_name(name), []).append(values)
    entries = {name: coalesce_arrays(arrays) for name, arrays in alternatives.items() if name}
    return create_map(entries) if entries else pa.nulls(len(context), context.type)


def _split_map(maps: pa.Array) -> dict[str, pa.Array]:
    """Return one column [n] per key."""
    keys = flatten_lists(maps)[1].field(0).unique().to_pylist()
    return {key: pc.map_lookup(maps, key, "first") for key in keys}
