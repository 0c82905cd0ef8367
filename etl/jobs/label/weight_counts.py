"""Counting the logged weight vectors of the live events, from which production's is inferred."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks
from etl.engine.exchange import reduce_values
from etl.schemas import EVENTS
from etl.tables.scan import scan_files
from safro.lake.delta_files import DataFile
from safro.lake.manifest import Manifest

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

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


def count_changed_weights(
    spark: SparkSession, manifest: Manifest, removed: Sequence[DataFile], added: Sequence[DataFile]
) -> Manifest:
    """Return `manifest` with the weight counts after these files of `events` change."""
    return update_weight_counts(manifest, _count_files(spark, removed), _count_files(spark, added))


def _count_files(spark: SparkSession, files: Sequence[DataFile]) -> WeightCounts:
    if not files:
        return Counter()
    batches = scan_files(spark, EVENTS, files, ["weights"])
    return reduce_values(batches.map(lambda rows: count_weights(rows["weights"])), _merge_counts)


def _merge_counts(parts: Iterable[WeightCounts]) -> WeightCounts:
    counts: WeightCounts = Counter()
    for part in parts:
        counts.update(part)
    frequent = Counter(dict(counts.most_common(_MAX_VECTORS + 1)))
    frequent[None] += counts.total() - frequent.total()
    return frequent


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
