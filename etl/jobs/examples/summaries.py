"""Small summaries of a day's inputs, from which the driver decides how to update that day."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from safro.lake import storage
from safro.lake.delta_files import DataFile

# Approximate sizes in memory. Counts are used, not file sizes, which depend on the files' layout.
_EVENT_BYTES, _CANDIDATE_BYTES = 300, 80
_FEEDBACK_KEYS = "feedback.key_value.key"


@dataclass(frozen=True)
class InputSummary:
    """A summary of one day's events."""

    event_bytes: int
    feedback_names: frozenset[str]


def summarize_days(days: Iterable[Sequence[DataFile]]) -> list[InputSummary]:
    """Return the summary of each day's event files, reading only feedback names and footers."""
    return [
        InputSummary(
            event_bytes=sum(map(_estimate_event_bytes, files)),
            feedback_names=_read_feedback_names(files),
        )
        for files in days
    ]


def _read_feedback_names(files: Iterable[DataFile]) -> frozenset[str]:
    """Return the keys of the `feedback` column in `files` of `events`."""
    names: set[str] = set()
    for file in files:
        with _open_file(file) as parquet:
            for batch in parquet.iter_batches(columns=[_FEEDBACK_KEYS], use_threads=False):
                entries: pa.StructArray = batch.column(0).flatten()
                names.update(pc.unique(entries.field(0)).to_pylist())
    return frozenset(names)


def _estimate_event_bytes(file: DataFile) -> int:
    with _open_file(file) as parquet:
        metadata = parquet.metadata
    paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    column = next(index for index, path in enumerate(paths) if path.startswith("item_ids."))
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    candidate_count = sum(group.column(column).num_values for group in groups)
    return file.rows * _EVENT_BYTES + candidate_count * _CANDIDATE_BYTES


def _open_file(file: DataFile) -> pq.ParquetFile:
    filesystem, path = storage.open_filesystem(file.location)
    return pq.ParquetFile(path, filesystem=filesystem, read_dictionary=[_FEEDBACK_KEYS])
