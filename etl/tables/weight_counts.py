"""Counting the logged weight vectors of the live events, from which production's is inferred."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks
from safro.lake.manifest import Manifest

_MAX_VECTORS = 512  # above the size of an action grid; more mean continuous weights
_DECIMALS = 6

# Events by weight vector. The key None holds those of the vectors beyond the most frequent.
type WeightCounts = Counter[tuple[float, ...] | None]


def count_weights(weights: pa.ChunkedArray) -> WeightCounts:
    """Return how many rows have each finite vector in the list column `weights`."""
    lists, counts = combine_chunks(weights.drop_null()), Counter[tuple[float, ...] | None]()
    lengths = pc.list_value_length(lists).to_numpy()
    for length in np.unique(lengths[lengths > 0]).tolist():
        values = lists.filter(lengths == length).flatten().to_numpy(zero_copy_only=False)
        with np.errstate(over="ignore"):
            vectors = values.reshape(-1, length).round(_DECIMALS) + 0.0  # -0.0 becomes 0.0
        vectors = vectors[np.isfinite(vectors).all(axis=1)]
        buffers = [None, pa.py_buffer(vectors.tobytes())]
        distinct = pa.Array.from_buffers(
            pa.binary(8 * length), len(vectors), buffers
        ).value_counts()
        most_frequent = np.argsort(-distinct.field("counts").to_numpy())[:_MAX_VECTORS]
        counts[None] += len(vectors)
        for entry in distinct.take(most_frequent).to_pylist():
            counts[tuple(np.frombuffer(entry["values"]).tolist())] = entry["counts"]
            counts[None] -= entry["counts"]
    return counts


def update_weight_counts(
    manifest: Manifest, removed: WeightCounts, added: WeightCounts
) -> Manifest:
    """Return `manifest` with the weight counts that result from removing and adding events."""
    counts = Counter[tuple[float, ...] | None](dict(manifest.weight_counts)) - removed + added
    total = max(manifest.weighted_event_count - removed.total(), 0) + added.total()
    by_frequency = sorted((-count, vector) for vector, count in counts.items() if vector)
    listed = tuple((vector, -count) for count, vector in by_frequency[:_MAX_VECTORS])
    other_count = max(total - sum(count for _, count in listed), 0)
    return manifest.with_changes(weight_counts=listed, other_weight_count=other_count)
