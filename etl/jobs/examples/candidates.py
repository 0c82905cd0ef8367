"""The candidates of requests, merged from their rows of `events`.

A flat log has one row per candidate, and a nested one lists them all in one row. If several rows
describe one candidate, the top position and the largest scores count, whatever the rows' order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks, flatten_numbers, mark_run_starts
from etl.labels.requests import select_request_rows


@dataclass(frozen=True)
class Candidates:
    """The c candidates of `request_count` requests, sorted by request and then by item id."""

    request_count: int
    request_index: np.ndarray  # [c]
    item_ids: pa.DictionaryArray  # [c]
    positions: np.ndarray  # float [c], NaN if not shown
    scores: np.ndarray  # float32 [c, objectives], NaN if missing
    entry_candidates: np.ndarray  # [entries of the events' lists] indices of the candidates
    is_inconsistent: np.ndarray  # bool [c]: its entries disagree on its position or a score

    @property
    def is_shown(self) -> np.ndarray:
        return ~np.isnan(self.positions)

    def count_by_request(self, mask: np.ndarray) -> np.ndarray:
        """Return how many of each request's candidates `mask` [c] selects, int64 [requests]."""
        return np.bincount(self.request_index[mask], minlength=self.request_count)


def merge_candidates(
    events: pa.Table, request_index: np.ndarray, request_count: int, objectives: Sequence[str]
) -> Candidates:
    """Return the candidates of `events`, whose rows belong to the requests `request_index` [rows].

    `objectives` are the scores to read.
    """
    lengths = pc.list_value_length(events["item_ids"]).fill_null(0).to_numpy()
    row_index = np.repeat(np.arange(events.num_rows), lengths)
    item_ids = combine_chunks(pc.list_flatten(events["item_ids"])).dictionary_encode()
    positions = flatten_numbers(events["positions"], lengths)
    scores = np.empty((len(positions), len(objectives)), np.float32)
    for column, name in enumerate(objectives):
        scores[:, column] = flatten_numbers(pc.map_lookup(events["scores"], name, "first"), lengths)

    keys = _compute_candidate_keys(request_index, row_index, item_ids, positions, scores)
    order = np.argsort(keys)
    is_start, entry_candidates = mark_run_starts(keys[order]), np.empty_like(order)
    starts, entry_candidates[order] = np.flatnonzero(is_start), np.cumsum(is_start) - 1

    def merge_values(values: np.ndarray, select: np.ufunc) -> np.ndarray:
        values = values.take(order, axis=0)
        return values if len(starts) == len(order) else select.reduceat(values, starts)

    is_inconsistent = np.zeros(len(starts), bool)
    if len(starts) < len(order):
        logged = np.column_stack([positions, scores])
        is_inconsistent = (merge_values(logged, np.fmin) < merge_values(logged, np.fmax)).any(
            axis=1
        )
    return Candidates(
        request_count=request_count,
        request_index=request_index[row_index[order[starts]]],
        item_ids=item_ids.take(order[starts]),
        positions=merge_values(positions, np.fmin),
        scores=merge_values(scores, np.fmax),
        entry_candidates=entry_candidates,
        is_inconsistent=is_inconsistent,
    )


def select_request_values(
    values: pa.ChunkedArray, events: pa.Table, request_index: np.ndarray, request_count: int
) -> pa.Array:
    """Return one of `values` [rows] per request: the non-null one with the lowest `row_hash`."""
    is_valid = values.is_valid().to_numpy()
    selected = select_request_rows(events, is_valid, request_index, request_count)
    return combine_chunks(values.take(pa.array(selected, mask=selected < 0)))


def _compute_candidate_keys(
    request_index: np.ndarray,
    row_index: np.ndarray,
    item_ids: pa.DictionaryArray,
    positions: np.ndarray,
    scores: np.ndarray,
) -> np.ndarray:
    """Return int64 keys that order list entries by request and item id, equal for one candidate.

    An ad may have no id, or the id of an organic result, so such a slot is keyed by its position.
    """
    item_count, key_range = len(item_ids.dictionary), len(item_ids.dictionary) + len(positions) + 2
    ranks = np.append(pc.rank(item_ids.dictionary).to_numpy().astype(np.int64), 0)
    items = ranks[item_ids.indices.fill_null(item_count).to_numpy()]
    request_keys = request_index[row_index].astype(np.int64) * key_range
    keys = request_keys + items
    is_shown, is_scored = ~np.isnan(positions), ~np.isnan(scores).all(axis=1)
    slots = np.flatnonzero(is_shown & ~is_scored)
    if slots.size:
        # Otherwise the entry may be the impression of a candidate that another row scores.
        is_separate = (
            (items[slots] == 0)
            | np.isin(row_index[slots], row_index[is_scored])
            | np.isin(keys[slots], keys[is_shown & is_scored])
        )
        slots = slots[is_separate]
        position_ranks = np.unique(positions[slots], return_inverse=True)[1]
        keys[slots] = request_keys[slots] + item_count + 1 + position_ranks
    return keys
