"""One version of the `examples` table, streamed through Petastorm in a deterministic order."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from typing import Literal, Self

import numpy as np
import pyarrow as pa

from safro.errors import CorruptFileError, LakeStateError
from safro.lake import storage
from safro.lake.delta_files import DataFile, list_data_files
from safro.lake.example_shards import get_shard_day
from training.data.block import SAMPLE_WEIGHT, Block
from training.data.petastorm_adapter import read_interleaved
from training.progress import track_loop

__all__ = ["SPLITS", "Block", "Examples", "Split"]

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")

_MAX_BLOCK_CANDIDATES = 20_000
_MAX_BLOCK_SEARCHES = 1000  # every action's list is ranked for each, however few its candidates
_BUFFER_BYTES = 32 << 20  # rows are grouped by candidate count within this much data
# An action with a lower propensity than this was explored, or is one arm of several.
_EXPLORED_PROPENSITY = 0.5


class Examples:
    """The examples that the lake at `lake` had at Delta `version`, of format 1 or 2."""

    def __init__(self, lake: str, version: int) -> None:
        self._location, self._version = storage.join_path(lake, "examples"), version
        files = sorted(list_data_files(self._location, version), key=lambda f: f.partition["shard"])
        self._files = {s: [f for f in files if f.partition["split"] == s] for s in SPLITS}

    def select_shard(self, index: int, count: int) -> Self:
        """Return a view with process `index`'s share of the training files, out of `count`."""
        view = copy.copy(self)
        view._files = {**self._files, "train": self._files["train"][index::count]}
        return view

    def count_searches(self, split: Split) -> int:
        """Return the number of searches in `split`."""
        return sum(file.rows for file in self._files[split])

    def list_days(self) -> list[date]:
        """Return the days that have training examples, in order; none in format 1."""
        days = {get_shard_day(file.partition["shard"]) for file in self._files["train"]}
        return sorted(day for day in days if day)

    def read_blocks(self, split: Split, limit: int | None = None) -> Iterator[Block]:
        """Yield `split`, or a uniform sample of `limit` rows, with the days interleaved.

        The sample takes a proportional prefix of each file, whose order is pseudo-random.
        """
        return _split_into_blocks(self._read_tables(self._files[split], limit))

    def read_weighted_sample(self, split: Split, limit: int) -> Iterator[Block]:
        """Yield every explored row of `split`, and the others at the rate `limit` / row count.

        A row is explored if its propensity is under 0.5. A mean weighted by `Block.sample_weight`
        is unbiased.
        """
        rate = min(1.0, limit / max(self.count_searches(split), 1))
        rng = np.random.default_rng(0)

        def sample_rows(rows: pa.Table) -> pa.Table:
            rates = np.where(rows["propensity"].to_numpy() < _EXPLORED_PROPENSITY, 1.0, rate)
            rows = rows.append_column(SAMPLE_WEIGHT, pa.array(1 / rates))
            return rows if rate == 1 else rows.filter(rng.random(len(rates)) < rates)

        return _split_into_blocks(map(sample_rows, self._read_tables(self._files[split])))

    def _read_tables(
        self, files: Sequence[DataFile], limit: int | None = None
    ) -> Iterator[pa.Table]:
        filesystem, root = storage.open_filesystem(self._location)
        row_counts = _allocate_rows([file.rows for file in files], limit)
        row_counts_by_path = {
            root + file.location.removeprefix(self._location): row_count
            for file, row_count in zip(files, row_counts, strict=True)
            if row_count
        }
        try:
            with track_loop(sum(row_counts), "searches") as progress:
                for rows in read_interleaved(filesystem, row_counts_by_path):
                    progress.done += rows.num_rows
                    yield rows
        except FileNotFoundError as error:
            raise LakeStateError(
                f"Version {self._version} of {self._location} is missing a data file: {error}"
            ) from None
        if progress.done != progress.total:
            raise CorruptFileError(
                f"Read {progress.done} rows from version {self._version} of {self._location}, "
                f"but expected {progress.total} from its Delta log."
            )


def _allocate_rows(row_counts: list[int], limit: int | None) -> list[int]:
    """Return counts that are proportional to `row_counts` and sum to at most `limit`."""
    if limit is None or limit >= sum(row_counts):
        return row_counts
    return np.diff(np.cumsum([0, *row_counts]) * limit // sum(row_counts)).tolist()


def _split_into_blocks(tables: Iterable[pa.Table]) -> Iterator[Block]:
    """Yield the rows of `tables` in blocks, which join rows of several small row groups."""
    pending: list[pa.Table] = []
    byte_count = 0
    for rows in tables:
        pending.append(rows)
        byte_count += rows.nbytes
        if byte_count >= _BUFFER_BYTES:
            yield from _group_by_candidate_count(pa.concat_tables(pending))
            pending, byte_count = [], 0
    if pending:
        yield from _group_by_candidate_count(pa.concat_tables(pending))


def _group_by_candidate_count(rows: pa.Table) -> Iterator[Block]:
    candidate_counts, row_counts = np.unique(rows["candidates"].to_numpy(), return_counts=True)
    rows = (rows.sort_by("candidates") if len(row_counts) > 1 else rows).combine_chunks()
    for candidates, count, stop in zip(
        candidate_counts, row_counts, row_counts.cumsum(), strict=True
    ):
        block_size = min(_MAX_BLOCK_CANDIDATES // candidates + 1, _MAX_BLOCK_SEARCHES)
        yield from map(Block, rows.slice(stop - count, count).to_batches(block_size))
