"""Printing a table in a stable order, one day at a time and without a JVM."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from etl.schemas import EXAMPLES, Table
from etl.tables.data_files import read_data_files
from safro.lake import storage
from safro.lake.delta_files import DataFile, list_data_files

_ROWS_PER_WRITE = 20_000


def export_table(
    lake: str, table: Table, version: int | None, file_format: str, output: BinaryIO
) -> None:
    """Write `version` of `table` to `output` as csv, jsonl or parquet. None writes no rows."""
    batches = _iter_batches(lake, table, version) if version is not None else iter(())
    if file_format == "parquet":
        with pq.ParquetWriter(output, table.arrow_schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
    elif file_format == "csv":
        write_csv(table.columns, batches, output)
    else:
        _write_lines(map(_format_json_lines, batches), output)


def write_csv(header: Iterable[str], batches: Iterable[pa.RecordBatch], output: BinaryIO) -> None:
    """Write `batches`, none of them empty, as CSV in which a spreadsheet evaluates no text."""
    output.write(f"{','.join(header)}\n".encode())
    _write_lines(map(_format_csv_lines, batches), output)


def _write_lines(batches: Iterable[pa.Array], output: BinaryIO) -> None:
    for lines in batches:
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0]
        output.write(text.as_buffer())
        output.write(b"\n")


def _iter_batches(lake: str, table: Table, version: int) -> Iterator[pa.RecordBatch]:
    groups = defaultdict(list)
    for file in list_data_files(storage.join_path(lake, table.name), version):
        groups[_get_group_key(table, file)].append(file)
    leading_columns = [name for name in ("ts", "user_id", "query") if name in table.columns]
    sort_keys = [(name, "ascending") for name in dict.fromkeys([*leading_columns, *table.key])]
    for key in sorted(groups, key=lambda key: (None in key, key)):
        rows = read_data_files(table, groups[key]).sort_by(sort_keys)
        yield from (batch for batch in rows.to_batches(_ROWS_PER_WRITE) if batch.num_rows)


def _get_group_key(table: Table, file: DataFile) -> tuple[Any, ...]:
    """Return the file's partition; in `examples` its day instead, if it has only one."""
    partition = tuple(file.partition[name] for name in table.partitions)
    if table is not EXAMPLES:
        return partition
    days = read_data_files(table, [file], ["day"])["day"].unique().to_pylist()
    return (days[0],) if len(days) == 1 else (date.max, *partition)


def _format_csv_lines(batch: pa.RecordBatch) -> pa.Array:
    """Return one line per row. Arrow's own writer would quote every text field and time."""
    cells = []
    for column in batch.columns:
        text = _format_as_text(column)
        if pa.types.is_string(column.type):  # a spreadsheet must not evaluate it
            text = pc.replace_substring_regex(text, r"^([\t\r]|\s*[=+\-@])", r"'\1")
        if pa.types.is_string(column.type) or pa.types.is_nested(column.type):
            # Where a spreadsheet splits at semicolons or tabs, a formula could start after one.
            quoted = _add_quotes(pc.replace_substring(text, '"', '""'))
            text = pc.if_else(pc.match_substring_regex(text, r'[",;\t\r\n]'), quoted, text)
        cells.append(text)
    return pc.binary_join_element_wise(*cells, ",", null_handling="replace")


def _format_json_lines(batch: pa.RecordBatch) -> pa.Array:
    parts: list[Any] = []
    for name in batch.schema.names:
        parts += [
            f'{"," if parts else "{"}"{name}":',
            _format_json_values(batch[name]).fill_null("null"),
        ]
    return pc.binary_join_element_wise(*parts, "}", "")


def _format_json_values(column: pa.Array) -> pa.Array:
    """Return each value as JSON. Only those that need escaping are encoded in Python."""
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
        text = pc.replace_substring_regex(column.cast(pa.string()), r"^-?\d+$", r"\0.0")
        needs_python = pc.invert(pc.is_finite(column))
    elif pa.types.is_string(column.type):
        text, needs_python = (
            _add_quotes(column),
            pc.match_substring_regex(column, r'[\x00-\x1f"\\]'),
        )
    elif pa.types.is_temporal(column.type) or pa.types.is_binary(column.type):
        return _add_quotes(_format_as_text(column))
    else:
        return _format_as_text(column)
    return pc.replace_with_mask(text, needs_python, _encode_json(column.filter(needs_python)))


def _add_quotes(text: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise('"', text, '"', "")


def _format_as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(column.type):
        clock = pc.replace_substring(column.cast(pa.timestamp("us")).cast(pa.string()), " ", "T")
        return pc.binary_join_element_wise(pc.replace_substring(clock, ".000000", ""), "Z", "")
    if pa.types.is_binary(column.type):
        return pa.array((value.hex() for value in column.to_pylist()), pa.string())
    return _encode_json(column) if pa.types.is_nested(column.type) else column.cast(pa.string())


def _encode_json(column: pa.Array) -> pa.Array:
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    values: list[Any] = column.to_pylist(maps_as_pydicts="strict")
    return pa.array((None if value is None else encode(value) for value in values), pa.string())
