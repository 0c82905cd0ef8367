"""Reading the logged weights of `events`, whose objectives may differ from row to row."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks, encode_values

WEIGHT_COLUMNS = ("weights", "objectives")


class WeightGroup(NamedTuple):
    """The rows whose weights have the same length and the same names."""

    objectives: tuple[str, ...]  # empty if the log does not name them
    rows: np.ndarray  # indices [r]
    weights: np.ndarray  # [r, length], finite


def group_weights(events: pa.Table) -> Iterator[WeightGroup]:
    """Yield the finite weight vectors of `events`, which has WEIGHT_COLUMNS."""
    vectors, names = (combine_chunks(events[column]) for column in WEIGHT_COLUMNS)
    lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
    codes = encode_values(pc.binary_join(names, "\0")) * (lengths.max(initial=0) + 1) + lengths
    for code in np.unique(codes[lengths > 0]):
        rows = np.flatnonzero(codes == code)
        values = vectors.take(rows).flatten().to_numpy(zero_copy_only=False).reshape(len(rows), -1)
        is_finite = np.isfinite(values).all(axis=1)
        yield WeightGroup(tuple(names[rows[0]].as_py() or ()), rows[is_finite], values[is_finite])
