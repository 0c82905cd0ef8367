"""The duplicate filter: input rows with equal `row_hash` and `ts` are copies of one row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import mark_run_starts, to_integers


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
