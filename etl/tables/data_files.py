"""Reading and writing the Parquet files of a lake's tables with Arrow, inside tasks.

A written file is only staged: no reader sees it until a `Transaction` adds it to the table.
"""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etl.arrays import encode_values, split_by_code
from etl.schemas import ALL_TABLES, EXAMPLES, Table
from safro.lake import storage
from safro.lake.delta_files import DataFile

COMPRESSION_RATIO = 3  # roughly: bytes in memory per byte in a file
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_ROW_GROUP_BYTES = 16 << 20  # Petastorm holds whole row groups in memory
_BATCH_BYTES = 32 << 20
_EXAMPLE_PAGE_ROWS = 256  # a sample is a prefix of each file, and decodes whole pages
# Other columns have too many distinct values to gain from dictionary encoding.
_DICTIONARY_COLUMNS = [
    *("baseline_source", "source", "reason", "model", "rollout", "weights.list.element"),
    "context.key_value.value",
    *(f"{name}.key_value.key" for name in ("context", "scores", "feedback")),
    *("positions.list.element", "objectives.list.element"),
]


@dataclass(frozen=True)
class DataFileWriter:
    """Stages data files in the lake at `lake`. Create one per command and pass it to the tasks."""

    lake: str
    write_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def write_rows(self, table: Table, rows: pa.Table) -> list[DataFile]:
        """Write one file per partition of `table` that `rows` has, and return the files.

        `rows` has at least the table's columns. Their order within a partition is preserved.
        """
        rows = rows.select(list(table.columns)).cast(table.arrow_schema)
        codes = np.zeros(rows.num_rows, np.int64)
        for name in table.partitions:
            codes = codes * rows.num_rows + encode_values(rows[name])
        return [self._write_partition(table, part) for _, part in split_by_code(rows, codes)]

    def delete_staged_files(self) -> None:
        """Delete every file of this writer, including those of failed task attempts.

        Call it only if none of them was committed.
        """
        for table in ALL_TABLES:
            for location, info in storage.walk_files(storage.join_path(self.lake, table.name)):
                if info.base_name.startswith(f"safro-{self.write_id}-"):
                    storage.delete_path(location)

    def _write_partition(self, table: Table, rows: pa.Table) -> DataFile:
        partition = {name: rows[name][0].as_py() for name in table.partitions}
        directories = [
            f"{name}={_NULL_PARTITION if value is None else value}"
            for name, value in partition.items()
        ]
        # `vacuum` recognises this name by safro.lake.layout.DATA_FILE_NAME.
        base_name = f"safro-{self.write_id}-{uuid.uuid4().hex[-16:]}.parquet"
        location = storage.join_path(self.lake, table.name, *directories, base_name)
        with open_output_stream(location) as stream:
            pq.write_table(
                rows.drop_columns(list(table.partitions)),
                stream,
                row_group_size=max(1, rows.num_rows * _ROW_GROUP_BYTES // max(rows.nbytes, 1)),
                use_dictionary=_DICTIONARY_COLUMNS,
                write_statistics=table.statistics_columns or False,
                write_batch_size=16_384,
                max_rows_per_page=_EXAMPLE_PAGE_ROWS if table == EXAMPLES else None,
                store_schema=False,
            )
            return DataFile(location, partition, rows.num_rows, stream.tell())


def open_output_stream(location: str) -> pa.NativeFile:
    """Return a stream that writes a new file, whose directory is created if needed."""
    filesystem, path = storage.open_filesystem(location)
    if not storage.is_remote(location):
        filesystem.create_dir(path.rpartition("/")[0])
    return filesystem.open_output_stream(path, compression=None)


def iter_data_file(
    table: Table, file: DataFile, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    """Yield the rows of `file` in order, some tens of MB at a time.

    Each batch has `columns` (by default all) with the types of `table.arrow_schema`. Partition
    columns are filled in, and a column that an older file lacks is null.
    """
    schema = select_schema(table, columns)
    filesystem, path = storage.open_filesystem(file.location)
    with pq.ParquetFile(path, filesystem=filesystem) as parquet:
        stored = [name for name in schema.names if name in parquet.schema_arrow.names]
        metadata = parquet.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        row_bytes = sum(group.total_byte_size for group in groups) // max(metadata.num_rows, 1)
        batch_size = max(1, _BATCH_BYTES // max(row_bytes, 64))
        for batch in parquet.iter_batches(batch_size, columns=stored, use_threads=False):
            yield _conform_batch(batch, schema, file.partition)


def read_data_files(
    table: Table, files: Iterable[DataFile], columns: Sequence[str] | None = None
) -> pa.Table:
    """Return all rows of `files` as one table; see `iter_data_file`."""
    batches = [batch for file in files for batch in iter_data_file(table, file, columns)]
    return pa.concat_tables(batches or [select_schema(table, columns).empty_table()])


def merge_batches(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield concatenations of consecutive `batches`, each but the last of some tens of MB."""
    return (rows for _, rows in merge_named_batches(("", batch) for batch in batches))


def merge_named_batches(
    batches: Iterable[tuple[str, pa.Table]], min_bytes: int = _BATCH_BYTES
) -> Iterator[tuple[str, pa.Table]]:
    """Yield concatenations of the `batches` of each name, all but its last above `min_bytes`."""
    pending, byte_counts = defaultdict(list), Counter[str]()
    for name, rows in batches:
        pending[name].append(rows)
        byte_counts[name] += rows.nbytes
        if byte_counts[name] >= min_bytes:
            del byte_counts[name]
            yield name, pa.concat_tables(pending.pop(name))
    for name, parts in pending.items():
        yield name, pa.concat_tables(parts)


def select_schema(table: Table, columns: Sequence[str] | None) -> pa.Schema:
    """Return the Arrow schema of `columns` of `table`, or of all its columns."""
    return pa.schema([table.arrow_schema.field(name) for name in columns or table.columns])


def _conform_batch(batch: pa.RecordBatch, schema: pa.Schema, partition: dict[str, Any]) -> pa.Table:
    stored = set(batch.schema.names)

    def get_column(column: pa.Field) -> pa.Array:
        if column.name in stored:
            return batch[column.name].cast(column.type)
        return pa.repeat(pa.scalar(partition.get(column.name), column.type), batch.num_rows)

    return pa.table([get_column(column) for column in schema], schema=schema)
