"""The duplicate filter: input rows with equal `row_hash` and `ts` are copies of one row."""

import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import mark_run_starts, to_integers

ROW_INDEX_BITS = 32  # an address is (file index << ROW_INDEX_BITS) + the row's index in that file


class RowSet(NamedTuple):
    """Indices of rows in one file, delta-encoded and compressed for their trip to the driver."""

    row_count: int
    encoded: bytes


def mark_duplicates(rows: pa.Table, priorities: np.ndarray | None = None) -> np.ndarray:
    """Return bool [n]: whether a row is a copy of one with a lower value in `priorities` [n].

    By default the first copy in row order is the one that is kept.
    """
    hashes, times_us = rows["row_hash"].to_numpy(), to_integers(rows["ts"])
    is_duplicate = np.zeros(len(hashes), dtype=bool)
    keys = hashes ^ times_us  # equal for copies, and rarely otherwise
    sorted_keys = np.sort(keys)
    repeated_keys = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
    if len(repeated_keys):
        tied = np.flatnonzero(pc.is_in(pa.array(keys), pa.array(repeated_keys)))
        ranks = tied if priorities is None else priorities[tied]
        tied = tied[np.lexsort((ranks, times_us[tied], hashes[tied]))]
        is_duplicate[tied] = ~mark_run_starts(hashes[tied], times_us[tied])
    return is_duplicate


def encode_row_sets(addresses: np.ndarray) -> Iterator[tuple[int, RowSet]]:
    """Yield each file index in `addresses` with the set of its rows."""
    addresses = np.sort(addresses)
    starts = np.flatnonzero(mark_run_starts(addresses >> ROW_INDEX_BITS))
    for part in np.split(addresses, starts)[1:]:
        deltas = np.diff(part.astype(np.uint32), prepend=np.uint32(0))
        yield int(part[0] >> ROW_INDEX_BITS), RowSet(len(part), zlib.compress(deltas.tobytes(), 1))


def decode_row_sets(row_sets: Iterable[RowSet], file_row_count: int) -> np.ndarray:
    """Return bool [file_row_count]: whether a row is in any of `row_sets`."""
    is_member = np.zeros(file_row_count, dtype=bool)
    for row_set in row_sets:
        is_member[np.cumsum(np.frombuffer(zlib.decompress(row_set.encoded), np.uint32))] = True
    return is_member
