"""Rows of `examples` as NumPy arrays."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np

SAMPLE_WEIGHT = "sample_weight"  # a field that `Examples.read_weighted_sample` adds

Rows = dict[str, np.ndarray]  # arrays of equal length, by name


class _BlockColumn:
    """An attribute that is the array of its name in `Block.rows`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, block: Block, owner: type) -> np.ndarray:
        return block.rows[self._name]


class Block:
    """b searches with the same number of candidates, n, so that no array is padded.

    A pinned slot is not a candidate. It shows only as a gap in `positions` and in
    `feedback_totals`.
    """

    search_id = _BlockColumn()
    user_id = _BlockColumn()
    ts = _BlockColumn()
    bucket = _BlockColumn()
    history = _BlockColumn()  # [b, features], NaN for a new user
    item_ids = _BlockColumn()  # JSON arrays
    scores = _BlockColumn()  # [b, n, m]
    feedback = _BlockColumn()  # [b, n, m], NaN where not observed
    feedback_totals = _BlockColumn()  # [b, m] over all shown results, NaN where not observed
    positions = _BlockColumn()  # [b, n], as shown after any later stage; 0 if not shown
    weights = _BlockColumn()  # [b, m], NaN if not logged
    has_other_weights = _BlockColumn()  # a score that is not an objective also had a weight
    propensity = _BlockColumn()  # NaN if not logged, or if the weights fused other objectives
    satisfaction = _BlockColumn()
    gap_s = _BlockColumn()  # NaN if no search followed
    reformulated = _BlockColumn()
    quick_switch = _BlockColumn()
    retained = _BlockColumn()

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.candidates = int(rows["candidates"][0])

    def __len__(self) -> int:
        return len(self.rows["candidates"])

    def filter_rows(self, keep: np.ndarray) -> Block:
        """Return the rows for which `keep` [b] is true. At least one must be."""
        return Block(select_rows(self.rows, keep))

    @cached_property
    def day(self) -> np.ndarray:
        return self.rows["day"].astype("M8[D]")

    @cached_property
    def query(self) -> list[str]:
        return self.rows["query"].tolist()

    @cached_property
    def contexts(self) -> list[dict[str, str]]:
        return json.loads(f"[{','.join(self.rows['context'])}]")

    @cached_property
    def is_ranker_logged(self) -> np.ndarray:
        """bool [b]: whether the row names the `model` of a Ranker, whose formula is then known."""
        return self.rows["model"] != ""

    @cached_property
    def sample_weight(self) -> np.ndarray:
        """[b]: the inverse of the row's sampling rate in `Examples.read_weighted_sample`, or 1."""
        return self.rows.get(SAMPLE_WEIGHT, np.ones(len(self)))


def concatenate_rows(parts: list[Rows]) -> Rows:
    """Return the concatenation of `parts`, key by key."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def buffer_rows(
    parts: Iterable[Rows], get_size: Callable[[Rows], int], min_size: int
) -> Iterator[Rows]:
    """Yield concatenations of consecutive `parts`, each but the last of at least `min_size`."""
    pending, size = [], 0
    for rows in parts:
        pending.append(rows)
        if (size := size + get_size(rows)) >= min_size:
            yield concatenate_rows(pending)
            pending, size = [], 0
    if pending:
        yield concatenate_rows(pending)


def select_rows(rows: Rows, indices: np.ndarray) -> Rows:
    """Return a copy of the rows at `indices`, which may be a boolean mask."""
    return {name: values[indices] for name, values in rows.items()}


def stack_candidates(rows: Rows) -> Rows:
    """Return `rows` with the reader's flat arrays stacked, and padded to the most candidates, n.

    `scores` [b, n, m] and `positions` [b, n] are padded with 0, and `feedback` [b, n, m] with NaN.
    The added `mask` [b, n] is False for padding.
    """
    mask = np.arange(rows["candidates"].max()) < rows["candidates"][:, None]

    def stack_column(name: str, padding: float, *shape: int) -> np.ndarray:
        values = np.concatenate(rows[name].tolist()).reshape(mask.sum(), *shape)
        if mask.all():
            return values.reshape(*mask.shape, *shape)
        padded = np.full((*mask.shape, *values.shape[1:]), padding, values.dtype)
        padded[mask] = values
        return padded

    return rows | {
        "scores": stack_column("scores", 0, -1),
        "feedback": stack_column("feedback", np.nan, -1),
        "positions": stack_column("positions", 0),
        "mask": mask,
    }
