"""Rows of `examples` as NumPy arrays."""

import json
from functools import cached_property

import numpy as np
import pyarrow as pa

SAMPLE_WEIGHT = "sample_weight"  # a column that the reader adds


class _BlockColumn:
    """A column that is converted on first use, since most readers need few of them."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, block: Block, owner: type) -> np.ndarray:
        values = vars(block)[self._name] = self._convert_column(block.table[self._name], block)
        return values

    def _convert_column(self, column: pa.Array, block: Block) -> np.ndarray:
        return column.to_numpy(zero_copy_only=False, writable=True)


class _PackedColumn(_BlockColumn):
    """A binary column whose values are little-endian arrays of one shape."""

    def __init__(self, dtype: str, per_candidate: bool = False) -> None:
        self._dtype, self._per_candidate = dtype, per_candidate

    def _convert_column(self, column: pa.Array, block: Block) -> np.ndarray:
        shape = (len(block), block.candidates) if self._per_candidate else (len(block),)
        return _unpack_column(column, self._dtype).reshape(*shape, -1)


class Block:
    """b searches with the same number of candidates, n, so that no array is padded.

    A pinned slot is not a candidate. It shows only as a gap in `positions` and in
    `feedback_totals`.
    """

    search_id = _BlockColumn()
    user_id = _BlockColumn()
    day = _BlockColumn()
    ts = _BlockColumn()
    bucket = _BlockColumn()
    history = _PackedColumn("<f4")  # [b, features], NaN for a new user
    item_ids = _BlockColumn()  # JSON arrays
    scores = _PackedColumn("<f4", per_candidate=True)  # [b, n, m]
    feedback = _PackedColumn("<f4", per_candidate=True)  # [b, n, m], NaN where not observed
    positions = _PackedColumn("<i4")  # [b, n], as shown after any later stage; 0 if not shown
    weights = _PackedColumn("<f4")  # [b, m], NaN if not logged
    propensity = _BlockColumn()  # NaN if not logged
    satisfaction = _BlockColumn()
    gap_s = _BlockColumn()  # NaN if no search followed
    reformulated = _BlockColumn()
    retained = _BlockColumn()

    def __init__(self, table: pa.RecordBatch) -> None:
        self.table = table
        self.candidates: int = table["candidates"][0].as_py()

    def __len__(self) -> int:
        return len(self.table)

    def filter_rows(self, keep: np.ndarray) -> Block:
        """Return the rows for which `keep` [b] is true. At least one must be."""
        return Block(self.table.filter(keep))

    @cached_property
    def query(self) -> list[str]:
        return self.table["query"].to_pylist()

    @cached_property
    def contexts(self) -> list[dict[str, str]]:
        return json.loads(f"[{','.join(self.table['context'].to_pylist())}]")

    @cached_property
    def feedback_totals(self) -> np.ndarray:
        """[b, m]: feedback summed over all shown results, NaN for an objective that has none."""
        if "feedback_totals" in self.table.schema.names:
            return _unpack_column(self.table["feedback_totals"], "<f4").reshape(len(self), -1)
        # Format 1 has no such column, and no search with a pinned slot.
        is_unobserved = np.isnan(self.feedback).all(axis=1)
        return np.where(is_unobserved, np.nan, np.nansum(self.feedback, axis=1))

    @cached_property
    def quick_switch(self) -> np.ndarray:
        """bool [b]. Format 1 has no such column, and its runs train on the plain label."""
        if "quick_switch" not in self.table.schema.names:
            return np.zeros(len(self), bool)
        return self.table["quick_switch"].to_numpy(zero_copy_only=False)

    @cached_property
    def is_ranker_logged(self) -> np.ndarray:
        """bool [b]: whether the row names the `model` of a Ranker, whose formula is then known."""
        if "model" not in self.table.schema.names:
            return np.zeros(len(self), bool)
        return self.table["model"].to_numpy(zero_copy_only=False) != ""

    @cached_property
    def sample_weight(self) -> np.ndarray:
        """[b]: the inverse of the row's sampling rate in `Examples.read_weighted_sample`, or 1."""
        if SAMPLE_WEIGHT not in self.table.schema.names:
            return np.ones(len(self))
        return self.table[SAMPLE_WEIGHT].to_numpy(zero_copy_only=False, writable=True)


def _unpack_column(column: pa.Array, dtype: str) -> np.ndarray:
    """Return a flat copy of all values of a binary column, which Arrow stores contiguously."""
    _, offsets, data = column.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[column.offset, column.offset + len(column)]]
    return np.frombuffer(data[start:stop], dtype).copy()
