"""Request identity: which rows of `events` describe the same request.

Rows with equal (user_id, ts, query, search_id) are one request; a flat log has one such row per
candidate. A later row also belongs to it if the user's previous row with the same non-null
`search_id` has the same query and is at most MAX_REQUEST_GAP_S older. Rows of different users or
queries are never one request, so a log may reuse its ids.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from etl.arrays import (
    combine_chunks,
    encode_values,
    hash_strings,
    mark_run_starts,
    sort_by_group,
    to_integers,
)
from etl.days import SECOND_US
from etl.labels.text import normalize_queries

MAX_REQUEST_GAP_S = 3600
REQUEST_COLUMNS = ("user_id", "ts", "query", "search_id")


@dataclass(frozen=True)
class RequestIndex:
    """The r requests in n events, ordered by user, time, normalised query and search_id."""

    first_rows: np.ndarray  # [r] index of the earliest event of each request
    row_requests: np.ndarray  # [n] index of the request of each event
    texts: pa.Array  # [r] normalised query


def find_requests(events: pa.Table, users: np.ndarray | None = None) -> RequestIndex:
    """Return the requests in `events`, which has REQUEST_COLUMNS and all rows of its users.

    `users` [n] are the integer codes of `user_id`, if the caller has them already.
    """
    users = encode_values(events["user_id"]) if users is None else users
    order, is_distinct, texts = sort_requests(events, users)
    distinct_rows = order[is_distinct]
    heads = _find_heads(events, users, distinct_rows)
    is_head = heads == np.arange(len(heads))
    row_requests = np.empty(len(order), np.int64)
    row_requests[order] = (np.cumsum(is_head) - 1)[heads][np.cumsum(is_distinct) - 1]
    first_rows = distinct_rows[is_head]
    return RequestIndex(first_rows, row_requests, texts.take(first_rows))


def select_request_rows(
    events: pa.Table, is_eligible: np.ndarray, row_requests: np.ndarray, request_count: int
) -> np.ndarray:
    """Return the index of each request's eligible event with the lowest `row_hash`, or -1."""
    rows = np.flatnonzero(is_eligible)
    rows = rows[sort_by_group(row_requests[rows], events["row_hash"].to_numpy()[rows])]
    rows = rows[mark_run_starts(row_requests[rows])]
    selected = np.full(request_count, -1)
    selected[row_requests[rows]] = rows
    return selected


def fill_search_ids(rows: pa.Table) -> pa.Array:
    """Return `search_id` [n], with each null replaced by an id derived from the other columns.

    The derived id is "<hex of ts in microseconds>-<hex of Spark's xxhash64(user_id, query)>".
    """
    search_ids = combine_chunks(rows["search_id"])
    if not search_ids.null_count:
        return search_ids
    if search_ids.null_count < len(search_ids):
        rows = rows.select(REQUEST_COLUMNS).filter(search_ids.is_null())
    queries = rows["query"].cast(pa.binary()).to_numpy()
    seeds = hash_strings(rows["user_id"]).view(np.uint64).tolist()
    hashes = np.fromiter(map(xxhash.xxh64_intdigest, queries, seeds, strict=True), np.uint64)
    derived = pc.binary_join_element_wise(
        _format_hex(to_integers(rows["ts"])), _format_hex(hashes), "-"
    )
    return pc.replace_with_mask(search_ids, search_ids.is_null(), derived)


def sort_requests(rows: pa.Table, users: np.ndarray) -> tuple[np.ndarray, np.ndarray, pa.Array]:
    """Sort by `users` [n], time, normalised query, search_id and query.

    Returns the order [n]; bool [n], whether a sorted row differs from the previous one; and the
    normalised queries [n], unsorted. Strings are compared only where user and time tie.
    """
    times_us, texts = to_integers(rows["ts"]), normalize_queries(combine_chunks(rows["query"]))
    order = sort_by_group(users, times_us)
    is_distinct = mark_run_starts(users[order], times_us[order])
    tied = np.flatnonzero(~is_distinct | ~np.append(is_distinct[1:], True))
    if len(tied):
        keys = [np.cumsum(is_distinct)[tied]]
        keys += [
            _rank_strings(column.take(order[tied]))
            for column in (texts, rows["search_id"], rows["query"])
        ]
        tie_order = np.lexsort(keys[::-1])
        order[tied] = order[tied][tie_order]
        is_distinct[tied] = mark_run_starts(*(key[tie_order] for key in keys))
    return order, is_distinct, texts


def _rank_strings(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return integers [n] that order and tie as `values` do, with nulls last."""
    encoded = combine_chunks(values).dictionary_encode(null_encoding="encode")
    return pc.rank(encoded.dictionary).to_numpy()[encoded.indices.to_numpy()]


def _find_heads(events: pa.Table, users: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return, for each of the sorted `rows`, the position in `rows` where its request starts."""
    heads = np.arange(len(rows))
    positions = np.flatnonzero(events["search_id"].is_valid().to_numpy()[rows])
    ids = encode_values(events["search_id"].take(rows[positions]))
    if not len(ids) or ids.max() + 1 == len(ids):
        return heads
    by_id = np.argsort(ids, kind="stable")  # within an id, still ordered by user and time
    positions, rows = positions[by_id], rows[positions[by_id]]
    queries = encode_values(events["query"].take(rows))
    is_start = mark_run_starts(ids[by_id], users[rows], queries)
    is_start[1:] |= np.diff(to_integers(events["ts"])[rows]) > MAX_REQUEST_GAP_S * SECOND_US
    heads[positions] = positions[is_start][np.cumsum(is_start) - 1]
    return heads


def _format_hex(values: np.ndarray) -> pa.Array:
    """Return 64-bit integers as upper-case hexadecimal strings without leading zeros."""
    digits = pa.py_buffer(values.byteswap().tobytes().hex().upper().encode())
    padded = pa.Array.from_buffers(pa.binary(16), len(values), [None, digits])
    return pc.ascii_ltrim(padded.cast(pa.binary()).view(pa.string()), "0")
