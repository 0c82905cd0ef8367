"""Conflicts: different versions of one request, as when a day is sent again with corrections.

Two rows of a request with the same time conflict if they have different weights; if they give the
same top item different positions, scores or propensities; or if they put different scored items
at the same top position. Rows that differ only in feedback, or that list different candidates at
different positions, do not conflict. A null value conflicts with nothing.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks, mark_run_starts, to_integers
from etl.ingest.row_hash import hash_column

_HASHED_COLUMNS = ("weights", "propensity", "positions", "scores")
VERSION_COLUMNS = (*_HASHED_COLUMNS, "item_ids")  # those of `events` that `digest_versions` reads
DIGEST_COLUMNS = (*(f"{name}_digest" for name in _HASHED_COLUMNS), "top_item", "top_position")
_NOT_SHOWN = np.iinfo(np.int32).max


def digest_versions(events: pa.Table) -> pa.Table:
    """Return `ts` and the int64 DIGEST_COLUMNS of `events`, where 0 stands for null.

    They are all that `mark_conflicts` needs, so the candidates themselves need no shuffle.
    """
    digests = {
        f"{name}_digest": hash_column(events[name]).view(np.int64) for name in _HASHED_COLUMNS
    }
    item_lists, position_lists = (combine_chunks(events[n]) for n in ("item_ids", "positions"))
    lengths = pc.list_value_length(item_lists).fill_null(0).to_numpy()
    has_positions = pc.list_value_length(position_lists).fill_null(-1).to_numpy() == lengths
    positions = np.full(lengths.sum(), _NOT_SHOWN, np.int64)
    logged = position_lists.filter(has_positions).flatten().fill_null(0).to_numpy()
    positions[np.repeat(has_positions, lengths)] = np.where(logged >= 1, logged, _NOT_SHOWN)

    # The minimum of (position, index) in each list is its top result, or else its first.
    has_items = lengths > 0
    starts = (np.cumsum(lengths) - lengths)[has_items]
    top = np.minimum.reduceat(positions << 32 | np.arange(len(positions)), starts)
    top_items, top_positions = np.zeros((2, events.num_rows), np.int64)
    top_items[has_items] = hash_column(item_lists.flatten().take(top & 0xFFFFFFFF))
    top_positions[has_items] = np.where(top >> 32 == _NOT_SHOWN, 0, top >> 32)
    # A row with one candidate, such as a click, is not another version of a whole list.
    top_items[lengths > 1] ^= 1
    top_positions[lengths > 1] *= -1
    top_positions[digests["scores_digest"] == 0] = 0
    return pa.table(
        {"ts": events["ts"], **digests, "top_item": top_items, "top_position": top_positions}
    )


def mark_conflicts(
    digests: pa.Table, row_requests: np.ndarray, priorities: np.ndarray | None = None
) -> np.ndarray:
    """Return bool [n]: whether a row conflicts with an earlier row of its request.

    Args:
        digests: The result of `digest_versions` for n events.
        row_requests: The index [n] of each event's request; see `find_requests`.
        priorities: Integers [n] that say which of two rows is earlier; by default, row order.
    """
    is_conflict = np.zeros(len(row_requests), dtype=bool)
    rows = np.flatnonzero(np.bincount(row_requests)[row_requests] > 1)
    if priorities is not None:
        rows = rows[np.argsort(priorities[rows])]
    weights, propensities, positions, scores, top_items, top_positions = (
        digests[name].to_numpy()[rows] for name in DIGEST_COLUMNS
    )
    times_us = to_integers(digests["ts"])[rows]
    for keys, compared in (
        (np.ones(len(rows), np.int64), [weights]),
        (top_items, [positions, scores, propensities]),
        (top_positions, [top_items]),
    ):
        order = np.lexsort((keys, times_us, row_requests[rows]))
        groups = np.cumsum(mark_run_starts(row_requests[rows[order]], times_us[order], keys[order]))
        for values in compared:
            has_value = (keys[order] != 0) & (values[order] != 0)
            present, is_first = order[has_value], mark_run_starts(groups[has_value])
            first_values = values[present[is_first]][np.cumsum(is_first) - 1]
            is_conflict[rows[present]] |= values[present] != first_values
    return is_conflict
