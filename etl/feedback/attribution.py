"""Attribution: which request a row of the `feedback` table belongs to.

A request is eligible for a row if it has the row's `search_id` and, where the row has a time, lies
between the attribution window before that time and CLOCK_SKEW_S after it. The row joins

    with a time      the last eligible request at or before it, or else the first one after it;
    with no time     the only eligible request.

A row that names a user joins that user's requests in this way. If none of them is eligible, as
when an id changed at login, it joins the only eligible request of another user.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks, encode_values, to_integers
from etl.days import SECOND_US
from safro.identity import UUID_PATTERN

CLOCK_SKEW_S = 60  # a browser's clock may run behind the search server's


class MatchOutcome(IntEnum):
    """Whether feedback counts, or the first reason why not. The manifest stores the names."""

    MATCHED = 0
    UNKNOWN_SEARCH = 1
    OUTSIDE_WINDOW = 2
    AMBIGUOUS = 3
    ITEM_NOT_SHOWN = 4


class Attribution(NamedTuple):
    """Both are [feedback rows]."""

    request_index: np.ndarray  # of the request that a row joins or is nearest to; -1 if unknown
    outcomes: np.ndarray  # MatchOutcome


def attribute_feedback(feedback: pa.Table, requests: pa.Table, window_s: float) -> Attribution:
    """Return the request of each row of `feedback`, whatever its item.

    Both tables have `search_id`, `user_id` and `ts`, and `requests` has one row per request. The
    result does not depend on the order of the rows, except among requests equal in all three.
    """
    row_count, request_count = feedback.num_rows, requests.num_rows
    if not request_count:
        return Attribution(np.full(row_count, -1), np.full(row_count, MatchOutcome.UNKNOWN_SEARCH))
    ids = encode_ids(requests["search_id"], feedback["search_id"])
    users = encode_ids(requests["user_id"], feedback["user_id"])
    user_ranks = pc.rank(requests["user_id"], tiebreaker="dense").to_numpy()
    request_us, feedback_us = to_integers(requests["ts"]), to_integers(feedback["ts"])
    has_id, has_user, has_time = (
        feedback[name].is_valid().to_numpy() for name in ("search_id", "user_id", "ts")
    )

    def find_requests(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order = np.lexsort((user_ranks, request_us, keys[:request_count]))
        row_keys = np.where(has_id, keys[request_count:], -1)
        nearest, counts = _search_requests(
            (keys[order], request_us[order]), (row_keys, feedback_us), has_time, window_s
        )
        return np.where(nearest >= 0, order[nearest], -1), counts

    nearest, eligible_counts = find_requests(ids)
    needs_single = has_user | ~has_time
    if has_user.any():
        own_nearest, own_counts = find_requests(ids * (users.max() + 1) + users)
        is_own = has_user & ((own_counts > 0) | ((eligible_counts == 0) & (own_nearest >= 0)))
        nearest[is_own], eligible_counts[is_own] = own_nearest[is_own], own_counts[is_own]
        needs_single &= ~(is_own & has_time)
    outcomes = np.select(
        [nearest < 0, eligible_counts == 0, needs_single & (eligible_counts > 1)],
        [MatchOutcome.UNKNOWN_SEARCH, MatchOutcome.OUTSIDE_WINDOW, MatchOutcome.AMBIGUOUS],
        MatchOutcome.MATCHED,
    )
    return Attribution(nearest, outcomes)


def locate_items(
    listing: tuple[np.ndarray, pa.Array], rows: tuple[np.ndarray, pa.Array | pa.ChunkedArray]
) -> np.ndarray:
    """Return the first index in `listing` of each of `rows`, or -1.

    Both are (request indices, item ids).
    """
    items = encode_ids(listing[1], rows[1])
    keys = np.concatenate([listing[0], rows[0]]) * (items.max(initial=0) + 1) + items
    listed_keys, row_keys = np.split(keys, [len(listing[0])])
    if not listed_keys.size:
        return np.full(len(row_keys), -1)
    order = np.argsort(listed_keys, kind="stable")
    nearest = order.take(np.searchsorted(listed_keys[order], row_keys), mode="clip")
    return np.where(listed_keys[nearest] == row_keys, nearest, -1)


def encode_ids(*columns: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return int64 codes of the concatenated string `columns`. A UUID has one code in any case."""
    ids = pa.concat_arrays([combine_chunks(column) for column in columns])
    encoded = ids.dictionary_encode(null_encoding="encode")
    texts, codes = encoded.dictionary, encoded.indices.to_numpy().astype(np.int64)
    if (lowered := pc.ascii_lower(texts)).equals(texts):
        return codes
    folded = pc.if_else(pc.match_substring_regex(lowered, f"^{UUID_PATTERN}$"), lowered, texts)
    return encode_values(folded)[codes]


def _search_requests(
    requests: tuple[np.ndarray, np.ndarray],
    feedback: tuple[np.ndarray, np.ndarray],
    has_time: np.ndarray,
    window_s: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's nearest index in the sorted `requests` or -1, and how many are eligible.

    Both arguments are (keys, microseconds).
    """
    (request_keys, request_us), (keys, us) = requests, feedback
    start, stop = (np.searchsorted(request_keys, keys, side) for side in ("left", "right"))
    # Times become ranks, so that one int64 orders requests by key and then by time.
    times, rank_count = np.unique(request_us), len(request_us) + 1
    request_order = np.searchsorted(request_keys, request_keys) * rank_count
    request_order += np.searchsorted(times, request_us)

    def find_first_after(offset_us: int) -> np.ndarray:
        ranks = np.searchsorted(times, us + offset_us, "right")
        return np.searchsorted(request_order, start * rank_count + ranks)

    first, after, end = map(
        find_first_after, (-round(window_s * SECOND_US) - 1, 0, CLOCK_SKEW_S * SECOND_US)
    )
    is_next = (after == start) | ((first == after) & (after < end))
    nearest = np.where(has_time, after - 1 + is_next, start)
    return np.where(start < stop, nearest, -1), np.where(
        has_time & (start < stop), end - first, stop - start
    )
