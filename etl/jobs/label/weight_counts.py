"""Counting the logged weight vectors of the live events, from which production's is inferred."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from etl.engine.exchange import reduce_values
from etl.schemas import EVENTS
from etl.tables.scan import scan_files
from etl.weights import WEIGHT_COLUMNS, group_weights
from safro.lake.delta_files import DataFile
from safro.lake.manifest import Manifest

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_MAX_VECTORS = 512  # above the size of an action grid; more mean continuous weights
_DECIMALS = 6

# Events by objectives and weights. The key None holds those beyond the most frequent vectors.
type WeightCounts = Counter[tuple[tuple[str, ...], tuple[float, ...]] | None]


def count_weights(events: pa.Table) -> WeightCounts:
    """Return how many of `events` have each finite weight vector."""
    counts: WeightCounts = Counter()
    for objectives, _, values in group_weights(events):
        with np.errstate(over="ignore"):
            vectors = values.round(_DECIMALS) + 0.0  # -0.0 becomes 0.0
        vectors = vectors[np.isfinite(vectors).all(axis=1)]
        buffers = [None, pa.py_buffer(vectors.tobytes())]
        distinct = pa.Array.from_buffers(
            pa.binary(8 * vectors.shape[1]), len(vectors), buffers
        ).value_counts()
        most_frequent = np.argsort(-distinct.field("counts").to_numpy())[:_MAX_VECTORS]
        counts[None] += len(vectors)
        for entry in distinct.take(most_frequent).to_pylist():
            counts[objectives, tuple(np.frombuffer(entry["values"]).tolist())] = entry["counts"]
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
    batches = scan_files(spark, EVENTS, files, WEIGHT_COLUMNS)
    return reduce_values(batches.map(count_weights), _merge_counts)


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
    counts: WeightCounts = Counter()
    for stored, count in manifest.weight_counts:
        key = (tuple(stored), tuple(stored.values())) if isinstance(stored, dict) else ((), stored)
        counts[key] = count
    counts = counts - removed + added
    total = max(manifest.weighted_event_count - removed.total(), 0) + added.total()
    by_frequency = sorted((-count, key) for key, count in counts.items() if key)
    listed = tuple(
        (dict(zip(objectives, vector, strict=True)) if objectives else vector, -count)
        for count, (objectives, vector) in by_frequency[:_MAX_VECTORS]
    )
    other_count = max(total - sum(count for _, count in listed), 0)
    return manifest.with_changes(weight_counts=listed, other_weight_count=other_count)
