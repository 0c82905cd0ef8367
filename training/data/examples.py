"""One version of the `examples` table, read through Petastorm in a deterministic order."""

import copy
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from safro.errors import InsufficientDataError, LakeStateError
from safro.lake import storage
from safro.lake.delta_files import DataFile, list_data_files
from safro.lake.example_shards import get_shard_day
from safro.lake.manifest import Manifest
from training.data.block import (
    SAMPLE_WEIGHT,
    Block,
    Rows,
    buffer_rows,
    select_rows,
    stack_candidates,
)
from training.data.decoding import create_transform_spec
from training.data.example_file import ExampleFile
from training.data.petastorm_adapter import import_petastorm, make_batch_reader
from training.progress import track_loop

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["SPLITS", "Block", "Examples", "Split"]

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")

# With more workers the order of the row groups would be nondeterministic.
_READER_DEFAULTS = {"seed": 0, "workers_count": 1, "results_queue_size": 2}
_MAX_BLOCK_CANDIDATES = 20_000
_MAX_BLOCK_SEARCHES = 1000  # every action's list is ranked for each, however few its candidates
_BUFFER_BYTES = 32 << 20  # rows are grouped by candidate count within this much data
_SEARCH_BYTES, _CANDIDATE_BYTES = 1000, 50
# An action with a lower propensity than this was explored, or is one arm of several.
_EXPLORED_PROPENSITY = 0.5


class Examples:
    """The examples that the lake at `lake` had at Delta `version`."""

    def __init__(self, lake: str, version: int) -> None:
        self._location, self.version = storage.join_path(lake, "examples"), version
        files = sorted(list_data_files(self._location, version), key=lambda f: f.partition["shard"])
        self._files = {s: [f for f in files if f.partition["split"] == s] for s in SPLITS}
        self.layout = (Manifest.find(lake) or Manifest()).get_example_layout(version)
        self._days: list[date] | None = None

    def select_days(self, first_day: date) -> Examples:
        """Return the examples from `first_day` on."""
        return self._with_files(
            {
                split: [f for f in files if get_shard_day(f.partition["shard"]) >= first_day]
                for split, files in self._files.items()
            }
        )

    def merge_splits(self) -> Examples:
        """Return these examples with every user in the training split. None is then held out."""
        files = sorted(chain(*self._files.values()), key=lambda file: file.partition["shard"])
        return self._with_files(self._files | {"train": files})

    def count_searches(self, split: Split) -> int:
        """Return the number of searches in `split`."""
        return sum(file.rows for file in self._files[split])

    def list_days(self) -> list[date]:
        """Return the days that have training examples, in order."""
        if self._days is None:
            parts = self.read_rows("train", schema_fields=["day"])
            days = (np.unique(rows["day"]).astype("M8[D]").tolist() for rows in parts)
            self._days = sorted(set(chain.from_iterable(days)))
        return self._days

    def create_reader(self, split: Split, limit: int | None = None, **options: Any) -> Any:
        """Return a Petastorm Reader of `split`, or of a uniform sample of `limit` rows.

        The sample takes a proportional prefix of each file, whose order is pseudo-random.
        `options` are those of `petastorm.make_batch_reader`. A `transform_spec` gets decoded rows.
        """
        files = self._open_files(split, limit)
        row_group_count = sum(len(file.row_group_sizes) for file in files)
        if row_group_count < (shard_count := options.get("shard_count") or 1):
            raise InsufficientDataError(
                f"The {split} split of {self._location} has {row_group_count} row groups, and "
                f"each of the {shard_count} readers needs one."
            )
        options["transform_spec"] = create_transform_spec(
            options.get("schema_fields"), options.get("transform_spec")
        )
        return make_batch_reader(files, **_READER_DEFAULTS | options)

    def read_rows(self, split: Split, limit: int | None = None, **options: Any) -> Iterator[Rows]:
        """Yield the row groups of `create_reader`, and stop it. An empty split yields nothing."""
        if not self.count_searches(split) or limit == 0:
            return
        reader = self.create_reader(split, limit, **options)
        # This also runs at exit, while the reader's threads can still be joined.
        stop_reader = weakref.finalize(reader, reader.__exit__, None, None, None)
        try:
            # Petastorm's pool can report the end early, if it races with its ventilator's last
            # items. The ventilator has then finished, so a second iteration is reliable.
            yield from (batch._asdict() for batch in chain(reader, reader))
        finally:
            stop_reader()

    def read_blocks(
        self, split: Split, limit: int | None = None, **options: Any
    ) -> Iterator[Block]:
        """Yield the rows of `read_rows` in blocks, which join rows of several small row groups."""
        row_count = min(self.count_searches(split), limit or self.count_searches(split))
        with track_loop(row_count // (options.get("shard_count") or 1), "searches") as progress:
            row_groups = self.read_rows(split, limit, **options)
            for rows in buffer_rows(row_groups, estimate_bytes, _BUFFER_BYTES):
                for block in _group_by_candidate_count(rows):
                    done = progress.done + round(block.sample_weight.sum())
                    progress.done = min(done, progress.total)
                    yield block

    def read_weighted_sample(self, split: Split, limit: int) -> Iterator[Block]:
        """Yield every explored row of `split`, and the others at the rate `limit` / row count.

        A row is explored if its propensity is under 0.5. A mean weighted by `Block.sample_weight`
        is unbiased.
        """
        rate = min(1.0, limit / max(self.count_searches(split), 1))
        rng = np.random.default_rng(0)

        def sample_rows(rows: pd.DataFrame) -> pd.DataFrame:
            rates = np.where(rows["propensity"] < _EXPLORED_PROPENSITY, 1.0, rate)
            return rows.assign(**{SAMPLE_WEIGHT: 1 / rates})[rng.random(len(rates)) < rates]

        fields = [(SAMPLE_WEIGHT, np.float64, (), False)]
        return self.read_blocks(
            split, transform_spec=import_petastorm().TransformSpec(sample_rows, fields)
        )

    def _with_files(self, files: dict[Split, list[DataFile]]) -> Examples:
        examples = copy.copy(self)
        examples._files, examples._days = files, None
        return examples

    def _open_files(self, split: Split, limit: int | None) -> list[ExampleFile]:
        files = self._files[split]
        row_counts = _allocate_rows([file.rows for file in files], limit)
        try:
            with ThreadPoolExecutor() as pool:
                return list(pool.map(ExampleFile, files, row_counts))
        except FileNotFoundError as error:
            raise LakeStateError(
                f"Version {self.version} of {self._location} is missing a data file: {error}"
            ) from None


def estimate_bytes(rows: Rows) -> int:
    """Return the approximate size in memory of the reader's `rows`."""
    return (_SEARCH_BYTES + _CANDIDATE_BYTES * rows["candidates"]).sum()


def _allocate_rows(row_counts: list[int], limit: int | None) -> list[int]:
    """Return counts that are proportional to `row_counts` and sum to at most `limit`."""
    if limit is None or limit >= sum(row_counts):
        return row_counts
    return np.diff(np.cumsum([0, *row_counts]) * limit // sum(row_counts)).tolist()


def _group_by_candidate_count(rows: Rows) -> Iterator[Block]:
    for candidate_count in np.unique(rows["candidates"]):
        indices = np.flatnonzero(rows["candidates"] == candidate_count)
        size = min(_MAX_BLOCK_CANDIDATES // candidate_count + 1, _MAX_BLOCK_SEARCHES)
        for start in range(0, len(indices), size):
            yield Block(stack_candidates(select_rows(rows, indices[start : start + size])))
