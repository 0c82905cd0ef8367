"""One Parquet file of `examples`, as the row groups that Petastorm's workers read."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from safro.errors import CorruptFileError
from safro.lake import storage
from safro.lake.delta_files import DataFile

_READ_BUFFER_BYTES = 64 << 10
# As in any Delta table, a file may be older than a column. Its rows then have these values.
_COLUMN_DEFAULTS = {
    "model": pa.scalar(""),
    "quick_switch": pa.scalar(False),
    "has_other_weights": pa.scalar(False),
}
_OPTIONAL_SCHEMA = pa.schema(
    {"feedback_totals": pa.binary()} | {name: v.type for name, v in _COLUMN_DEFAULTS.items()}
)


class ExampleFile:
    """The first `row_count` rows of `file`. The constructor reads its footer."""

    def __init__(self, file: DataFile, row_count: int) -> None:
        self.location = file.location
        filesystem, path = storage.open_filesystem(file.location)
        self._metadata = metadata = pq.read_metadata(path, filesystem=filesystem)
        if metadata.num_rows != file.rows:
            raise CorruptFileError(
                f"{file.location} has {metadata.num_rows} rows, but its Delta log says {file.rows}."
            )
        self.schema = pa.unify_schemas([metadata.schema.to_arrow_schema(), _OPTIONAL_SCHEMA])
        sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        sizes = np.diff(np.cumsum([0, *sizes]).clip(max=row_count)).tolist()
        self.row_group_sizes = [size for size in sizes if size]

    def read_row_group(self, index: int, columns: Sequence[str]) -> pa.Table:
        """Return `columns` of row group `index`, with defaults for those that the file lacks."""
        rows = self._read_stored_columns(index, columns)
        arrays = dict(zip(rows.column_names, rows.columns, strict=True))
        for name, default in _COLUMN_DEFAULTS.items():
            missing = pa.nulls(self.row_group_sizes[index], default.type)
            arrays[name] = arrays.get(name, missing).fill_null(default)
        if "feedback_totals" in columns and "feedback_totals" not in arrays:
            rows = self._read_stored_columns(index, ["feedback", "candidates"])
            arrays["feedback_totals"] = pa.array(_sum_feedback(**row) for row in rows.to_pylist())
        return pa.table({name: arrays[name] for name in columns})

    def _read_stored_columns(self, index: int, columns: Sequence[str]) -> pa.RecordBatch:
        # Unbuffered, Arrow reads whole column chunks to decode a prefix. On an object store that
        # is still faster than many small requests.
        is_local = not storage.is_remote(self.location)
        filesystem, path = storage.open_filesystem(self.location)  # with current credentials
        with filesystem.open_input_file(path) as file:
            parquet = pq.ParquetFile(
                file,
                metadata=self._metadata,
                pre_buffer=not is_local,
                buffer_size=_READ_BUFFER_BYTES if is_local else 0,
            )
            size = self.row_group_sizes[index]
            return next(parquet.iter_batches(size, [index], columns, use_threads=False))


def _sum_feedback(feedback: bytes, candidates: int) -> bytes:
    """Return one search's packed totals, NaN for an objective that has no feedback."""
    values = np.frombuffer(feedback, "<f4").reshape(candidates, -1)
    return np.where(np.isnan(values).all(axis=0), np.nan, np.nansum(values, axis=0)).tobytes()
