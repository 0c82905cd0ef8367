"""The candidates of requests, merged from their rows of `events` and `feedback`.

A flat log has one row per candidate, and a nested one lists them all in one row. If several rows
describe one candidate, the top position and the largest values count, whatever the rows' order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks, mark_run_starts
from etl.labels.requests import select_request_rows


@dataclass(frozen=True)
class Candidates:
    """The c candidates of `request_count` requests, sorted by request and then by item id."""

    request_count: int
    request_index: np.ndarray  # [c]
    item_ids: pa.DictionaryArray  # [c]
    positions: np.ndarray  # float [c], NaN if not shown
    scores: np.ndarray  # float32 [c, objectives], NaN if missing
    feedback: np.ndarray  # float32 [c, feedback names]; 0 if there is none, or if not shown
    is_inconsistent: np.ndarray  # bool [c]: its entries disagree on its position or a score

    @property
    def is_shown(self) -> np.ndarray:
        return ~np.isnan(self.positions)

    def count_by_request(self, mask: np.ndarray) -> np.ndarray:
        """Return how many of each request's candidates `mask` [c] selects, int64 [requests]."""
        return np.bincount(self.request_index[mask], minlength=self.request_count)

    def sum_feedback(self) -> np.ndarray:
        """Return each request's feedback totals, float64 [requests, feedback names]."""
        totals = np.zeros((self.request_count, self.feedback.shape[1]))
        np.add.at(totals, self.request_index[self.is_shown], self.feedback[self.is_shown])
        return totals

    def add_feedback(self, rows: pa.Table, request_index: np.ndarray, names: Sequence[str]) -> None:
        """Merge `rows` of the `feedback` table into the shown candidates' `feedback`.

        `request_index` [rows] is from `attribute_feedback`, and `names` are the feedback's columns.
        """
        shown = np.flatnonzero(self.is_shown & self.item_ids.is_valid().to_numpy(False))
        if not (shown.size and rows.num_rows):
            return
        dictionary = self.item_ids.dictionary
        keys = self.request_index[shown] * len(dictionary)
        keys += self.item_ids.indices.take(shown).to_numpy()
        order = np.argsort(keys, kind="stable")
        items = pc.index_in(rows["item_id"], dictionary).fill_null(-1).to_numpy()
        row_keys = request_index * len(dictionary) + items
        nearest = order.take(np.searchsorted(keys[order], row_keys), mode="clip")
        is_match = (request_index >= 0) & (items >= 0) & (keys[nearest] == row_keys)
        targets = shown[nearest[is_match]]
        # An inline 0 means no feedback, so it must not override a negative amount.
        self.feedback[self.feedback == 0] = np.nan
        for column, name in enumerate(names):
            values = pc.map_lookup(rows["feedback"], name, "first").to_numpy()[is_match]
            np.fmax.at(self.feedback[:, column], targets, _to_finite_float32(values))
        np.nan_to_num(self.feedback, copy=False)


def merge_candidates(
    events: pa.Table,
    request_index: np.ndarray,
    request_count: int,
    objectives: Sequence[str],
    feedback_names: Sequence[str] = (),
) -> Candidates:
    """Return the candidates of `events`, whose rows belong to the requests `request_index` [rows].

    `objectives` are the scores to read, and `feedback_names` the feedback columns.
    """
    lengths = pc.list_value_length(events["item_ids"]).fill_null(0).to_numpy()
    row_index = np.repeat(np.arange(events.num_rows), lengths)
    item_ids = combine_chunks(pc.list_flatten(events["item_ids"])).dictionary_encode()
    positions = _flatten_lists(events["positions"], lengths)
    scores = _flatten_maps(events["scores"], objectives, lengths)
    feedback = _to_finite_float32(_flatten_maps(events["feedback"], feedback_names, lengths))

    keys = _compute_candidate_keys(request_index, row_index, item_ids, positions, scores)
    order = np.argsort(keys)
    starts = np.flatnonzero(mark_run_starts(keys[order]))

    def merge_values(values: np.ndarray, select: np.ufunc) -> np.ndarray:
        values = values.take(order, axis=0)
        return values if len(starts) == len(order) else select.reduceat(values, starts)

    is_inconsistent = np.zeros(len(starts), bool)
    if len(starts) < len(order):
        logged = np.column_stack([positions, scores])
        is_inconsistent = (merge_values(logged, np.fmin) < merge_values(logged, np.fmax)).any(
            axis=1
        )
    positions, feedback = merge_values(positions, np.fmin), merge_values(feedback, np.fmax)
    feedback[np.isnan(feedback) | np.isnan(positions)[:, None]] = 0
    return Candidates(
        request_count=request_count,
        request_index=request_index[row_index[order[starts]]],
        item_ids=item_ids.take(order[starts]),
        positions=positions,
        scores=merge_values(scores, np.fmax),
        feedback=feedback,
        is_inconsistent=is_inconsistent,
    )


def sum_feedback(
    events: pa.Table,
    request_index: np.ndarray,
    request_count: int,
    feedback: pa.Table,
    feedback_request_index: np.ndarray,
    names: Sequence[str],
) -> np.ndarray:
    """Return the sums [requests, names] of feedback over each request's shown results.

    `events` has `item_ids`, `positions`, `scores` and `feedback`. `feedback_request_index` is from
    `attribute_feedback`.
    """
    candidates = merge_candidates(events, request_index, request_count, names, names)
    candidates.add_feedback(feedback, feedback_request_index, names)
    return candidates.sum_feedback()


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


def _flatten_maps(maps: pa.ChunkedArray, names: Sequence[str], lengths: np.ndarray) -> np.ndarray:
    """Return float32 [list entries, names] from a map<string, array<double>> column."""
    values = np.empty((lengths.sum(), len(names)), np.float32)
    for column, name in enumerate(names):
        values[:, column] = _flatten_lists(pc.map_lookup(maps, name, "first"), lengths)
    return values


def _flatten_lists(lists: pa.ChunkedArray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenated `lists` as float32, with `lengths[i]` NaNs for a null list."""
    values = np.full(lengths.sum(), np.nan, np.float32)
    is_present = np.repeat(lists.is_valid().to_numpy(), lengths) if lists.null_count else ...
    with np.errstate(over="ignore"):
        values[is_present] = pc.list_flatten(lists).to_numpy()
    return values


def _to_finite_float32(values: np.ndarray) -> np.ndarray:
    """Return `values` as float32, with NaN in place of infinities."""
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    values[np.isinf(values)] = np.nan
    return values
