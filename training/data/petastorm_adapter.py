"""Petastorm 0.12.1 on current versions of pyarrow and NumPy.

Petastorm needs the `ParquetDataset` that pyarrow 15 removed, and Spark needs pyarrow 15 or newer.
This module supplies the part of it that Petastorm uses, inside Petastorm's own modules only.
"""

import importlib
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from training.data.example_file import ExampleFile


def make_batch_reader(files: Sequence[ExampleFile], **options: Any) -> Any:
    """Return the Reader of `petastorm.make_batch_reader(urls_of_files, **options)`."""
    # Petastorm would cut a path at a # or a ?, and look up any other scheme in fsspec.
    files_by_path = {f"/{quote(file.location.lstrip('/'))}": file for file in files}
    return import_petastorm().make_batch_reader(
        [f"file://{path}" for path in files_by_path],
        filesystem=SimpleNamespace(open=files_by_path.__getitem__),
        **options,
    )


@dataclass
class _LegacyPiece:
    """pyarrow's former `ParquetDatasetPiece`: a file, or one of its row groups."""

    path: str
    open_file_func: Callable[[str], ExampleFile]
    row_group: int = 0
    partition_keys: Sequence[str] = ()

    def get_metadata(self) -> SimpleNamespace:
        file = self.open_file_func(self.path)
        schema = SimpleNamespace(to_arrow_schema=lambda: file.schema)
        return SimpleNamespace(num_row_groups=len(file.row_group_sizes), schema=schema)

    def read(self, columns: Collection[str], partitions: None) -> pa.Table:
        return self.open_file_func(self.path).read_row_group(self.row_group, sorted(columns))


class _LegacyDataset:
    """pyarrow's former `ParquetDataset`."""

    partitions = metadata = common_metadata = None

    def __init__(self, paths: Sequence[str], filesystem: Any, filters: Any = None, **_: Any):
        if filters:
            raise ValueError("`filters` is not supported; pass a `predicate` or `transform_spec`.")
        self.fs = filesystem
        self.pieces = [_LegacyPiece(path, filesystem.open) for path in paths]


@cache
def import_petastorm() -> ModuleType:
    """Return the module `petastorm`. Afterwards `import petastorm.pytorch` and the like work."""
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
    worker = petastorm.arrow_reader_worker
    for module in (petastorm.reader, worker, petastorm.etl.dataset_metadata):
        module.pq = SimpleNamespace(ParquetDataset=_LegacyDataset, ParquetDatasetPiece=_LegacyPiece)
    # The worker opens each piece as a ParquetFile, and then reads through the piece instead.
    worker.ParquetFile = lambda file: None
    petastorm.unischema.np = SimpleNamespace(**vars(np), unicode_=np.str_, string_=np.bytes_)
    # Text stays an object array, because np.str_ would pad every value to the longest one.
    worker.np = SimpleNamespace(**vars(np), unicode_=object)
    return petastorm
