"""Petastorm 0.12.1 on current versions of pyarrow and NumPy.

Petastorm needs the `ParquetDataset` that pyarrow 15 removed, and Spark needs pyarrow 15 or newer.
This module supplies the part of it that Petastorm uses, inside Petastorm's own modules only.
"""

import importlib
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileSystem, LocalFileSystem

_READ_BUFFER_BYTES = 64 << 10


@dataclass(frozen=True)
class RowGroup:
    """The first `row_count` rows of one row group of a Parquet file."""

    filesystem: FileSystem
    path: str
    metadata: pq.FileMetaData
    index: int
    row_count: int

    def read_columns(self, columns: Collection[str]) -> pa.Table:
        """Return the rows, with `columns` in alphabetical order."""
        with self.filesystem.open_input_file(self.path) as file:
            # Unbuffered, Arrow reads whole column chunks to decode a prefix. On an object store
            # that is still faster than many small requests.
            is_local = isinstance(self.filesystem, LocalFileSystem)
            parquet = pq.ParquetFile(
                file,
                metadata=self.metadata,
                pre_buffer=not is_local,
                buffer_size=_READ_BUFFER_BYTES if is_local else 0,
            )
            batches = parquet.iter_batches(
                self.row_count, [self.index], sorted(columns), use_threads=False
            )
            return pa.Table.from_batches([next(batches)])


def read_interleaved(filesystem: FileSystem, row_counts: Mapping[str, int]) -> Iterator[pa.Table]:
    """Yield the first `row_counts[path]` rows of each file; see `list_row_groups` for the order."""
    if not (row_groups := list_row_groups(filesystem, row_counts)):
        return
    with create_batch_reader(row_groups) as reader:
        # Petastorm's last stage would make a Python object of every value, by way of pandas.
        reader._results_queue_reader.read_next = _get_next_table
        yield from reader


def list_row_groups(filesystem: FileSystem, row_counts: Mapping[str, int]) -> list[RowGroup]:
    """Return the row groups with the first `row_counts[path]` rows of each file.

    They are interleaved, so that any long run of them is spread evenly over the files.
    """
    with ThreadPoolExecutor() as pool:
        footers = pool.map(lambda path: pq.read_metadata(path, filesystem=filesystem), row_counts)
    phases = np.random.default_rng(0).random(len(row_counts))
    row_groups, progress = [], []
    for (path, row_count), metadata, phase in zip(row_counts.items(), footers, phases, strict=True):
        offset = 0
        for index in range(metadata.num_row_groups):
            if size := min(metadata.row_group(index).num_rows, row_count - offset):
                row_groups.append(RowGroup(filesystem, path, metadata, index, size))
                progress.append((offset + phase * size) / row_count)
                offset += size
    return [row_groups[index] for index in np.argsort(progress, kind="stable")]


def create_batch_reader(row_groups: Sequence[RowGroup]) -> Any:
    """Return a Petastorm reader that yields `row_groups` in order."""
    return _import_petastorm().make_batch_reader(
        # Each URL is an index. Petastorm would cut a real path at a # or a ?.
        [f"file:///{index}" for index in range(len(row_groups))],
        filesystem=SimpleNamespace(open=lambda url: row_groups[int(url[1:])]),
        workers_count=1,  # more would make the order nondeterministic
        results_queue_size=2,
        shuffle_row_groups=False,
    )


def _get_next_table(workers: Any, *_: Any) -> pa.Table:
    try:
        return workers.get_results()
    except _import_petastorm().workers_pool.EmptyResultError:
        raise StopIteration from None


@dataclass
class _LegacyPiece:
    """pyarrow's former `ParquetDatasetPiece`, over a RowGroup that it presents as a file."""

    path: str
    open_file_func: Any
    row_group: int | None = None
    partition_keys: Sequence[str] = ()

    def get_metadata(self) -> SimpleNamespace:
        schema = self.open_file_func(self.path).metadata.schema
        return SimpleNamespace(num_row_groups=1, schema=schema)

    def read(self, columns: Collection[str], partitions: None) -> pa.Table:
        return self.open_file_func(self.path).read_columns(columns)


class _LegacyDataset:
    """pyarrow's former `ParquetDataset`."""

    partitions = metadata = common_metadata = None

    def __init__(self, paths: Sequence[str], filesystem: Any, **_: Any) -> None:
        self.fs = filesystem
        self.pieces = [_LegacyPiece(path, filesystem.open) for path in paths]


@cache
def _import_petastorm() -> ModuleType:
    removed_modules: dict[str, Any] = {
        "pyarrow.filesystem": SimpleNamespace(LocalFileSystem=None),
        "pyarrow.hdfs": SimpleNamespace(HadoopFileSystem=type("HadoopFileSystem", (), {})),
    }
    sys.modules.update(removed_modules)
    try:
        with warnings.catch_warnings(action="ignore"):
            petastorm = importlib.import_module("petastorm")
    finally:
        for name in removed_modules:
            del sys.modules[name]
    legacy_parquet = SimpleNamespace(
        ParquetDataset=_LegacyDataset, ParquetDatasetPiece=_LegacyPiece
    )
    for name in ("reader", "arrow_reader_worker", "etl.dataset_metadata"):
        vars(sys.modules[f"petastorm.{name}"])["pq"] = legacy_parquet
    # The worker opens each piece as a ParquetFile, and then reads through the piece instead.
    vars(sys.modules["petastorm.arrow_reader_worker"])["ParquetFile"] = lambda row_group: None
    legacy_numpy = SimpleNamespace(**{**vars(np), "unicode_": np.str_, "string_": np.bytes_})
    vars(sys.modules["petastorm.unischema"])["np"] = legacy_numpy
    return petastorm
