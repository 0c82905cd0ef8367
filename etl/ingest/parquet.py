"""Reading the used columns of Parquet row groups, in batches of bounded size."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from etl.ingest.columns import SchemaPath
from etl.ingest.text import translate_read_errors
from safro.errors import LogFormatError
from safro.lake import storage

MAX_BATCH_ROWS = 131_072
_MAX_BATCH_VALUES = 1_000_000
_MAX_BATCH_BYTES = 32 << 20


@contextmanager
def open_parquet(location: str) -> Iterator[pq.ParquetFile]:
    """Yield the open file.

    Raises:
        LogFormatError: The file is truncated or damaged, on opening or on reading.
    """
    filesystem, path = storage.open_filesystem(location)
    with translate_read_errors(location), filesystem.open_input_file(path) as file:
        try:
            yield pq.ParquetFile(
                file, buffer_size=4 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us"
            )
        except pa.ArrowInvalid as error:
            raise LogFormatError(f"{location} is not a valid Parquet file: {error}") from None


def read_row_groups(
    file: pq.ParquetFile,
    row_groups: Sequence[int],
    used_paths: Collection[SchemaPath],
    max_rows: int = MAX_BATCH_ROWS,
) -> Iterator[pa.RecordBatch]:
    """Yield the leaf columns at or below `used_paths`. Other columns are not decoded."""
    leaf_paths = _iterate_leaf_paths(pa.struct(file.schema_arrow), ())
    leaves = [
        index
        for index, path in enumerate(leaf_paths)
        if any(path[:depth] in used_paths for depth in range(len(path) + 1))
    ] or [0]
    columns = [file.schema.column(index) for index in leaves]
    has_int96 = any(column.physical_type == "INT96" for column in columns)
    for row_group in row_groups:
        metadata = file.metadata.row_group(row_group)
        chunks = [metadata.column(index) for index in leaves]
        batch_count = max(
            sum(chunk.num_values for chunk in chunks) / _MAX_BATCH_VALUES,
            sum(chunk.total_uncompressed_size for chunk in chunks) / _MAX_BATCH_BYTES,
            1,
        )
        batch_rows = max(min(int(metadata.num_rows / batch_count), max_rows), 1)
        paths = [column.path for column in columns]
        for batch in file.iter_batches(batch_rows, [row_group], paths, use_threads=False):
            yield _mark_utc(batch) if has_int96 else batch


def _iterate_leaf_paths(dtype: pa.DataType, path: SchemaPath) -> Iterator[SchemaPath]:
    """Yield one path per Parquet column, in the file's order."""
    if isinstance(dtype, pa.BaseExtensionType):
        dtype = dtype.storage_type
    if dtype.num_fields == 0:
        yield path
    for index in range(dtype.num_fields):
        child_path = (*path, index) if pa.types.is_struct(dtype) else path
        yield from _iterate_leaf_paths(dtype.field(index).type, child_path)


def _mark_utc(batch: pa.RecordBatch) -> pa.RecordBatch:
    """INT96 timestamps, which Spark and Hive write, are instants; Arrow reads them as zoneless."""

    def convert_type(dtype: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(dtype):
            return pa.struct([field.with_type(convert_type(field.type)) for field in dtype])
        return pa.timestamp("us", "UTC") if dtype == pa.timestamp("us") else dtype

    return batch.cast(pa.schema(convert_type(pa.struct(batch.schema))))
