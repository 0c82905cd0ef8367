"""Rows of arrays, computed once and cached on local disk for the epochs that follow."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from training.data.block import Rows, buffer_rows
from training.distributed import DEVICE

Batch = dict[str, torch.Tensor]

_CHUNK_ROWS = 32_768  # in memory at a time, and shuffled together


class DiskCachedDataset:
    """The concatenation of `parts`, which all have the same keys.

    The rows hold query text, so they are cached in a private file that has no name in the
    temporary directory. The kernel frees it when the process ends, even on SIGKILL.
    """

    def __init__(self, parts: Iterable[Rows]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)
        self._chunks: list[dict[str, int]] = []  # the offset of each array in the file
        self.row_count = 0
        for rows in buffer_rows(parts, _count_rows, _CHUNK_ROWS):
            self.row_count += _count_rows(rows)
            self._write_chunk(rows)

    def iter_batches(
        self, size: int = 2048, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        """Yield every row once, in batches of at most `size`, shuffled if there is an `rng`."""
        chunk_count = len(self._chunks)
        for index in range(chunk_count) if rng is None else rng.permutation(chunk_count):
            rows = self._read_chunk(int(index))
            row_count, chunk = _count_rows(rows), convert_to_batch(rows)
            order = np.arange(row_count) if rng is None else rng.permutation(row_count)
            for indices in torch.from_numpy(order).to(DEVICE).tensor_split(-(-row_count // size)):
                yield {name: values.index_select(0, indices) for name, values in chunk.items()}

    def _write_chunk(self, rows: Rows) -> None:
        offsets = {}
        for name, values in rows.items():
            offsets[name] = self._file.tell()
            np.save(self._file, values, allow_pickle=False)
        self._chunks.append(offsets)

    def _read_chunk(self, index: int) -> Rows:
        rows = {}
        for name, offset in self._chunks[index].items():
            self._file.seek(offset)
            rows[name] = np.load(self._file)
        return rows


def convert_to_batch(rows: Rows) -> Batch:
    """Return `rows` as tensors on the device, with `characters` cut to the longest query."""
    if "characters" in rows:
        width = np.flatnonzero(rows["characters"].any(axis=0))[-1] + 3  # with two padding zeros
        rows = {**rows, "characters": rows["characters"][:, :width]}
    return {name: torch.from_numpy(values).to(DEVICE) for name, values in rows.items()}


def _count_rows(rows: Rows) -> int:
    return len(next(iter(rows.values())))
