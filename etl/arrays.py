"""Vectorised operations on Arrow and NumPy arrays that the task kernels share."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

SPARK_HASH_SEED = 42


def encode_values(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return int64 codes [n] that are equal exactly where `values` are, nulls included."""
    encoded = combine_chunks(values).dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64)


def hash_strings(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return Spark's `xxhash64` of each string as int64 [n]. A null hashes like ""."""
    encoded = combine_chunks(values).fill_null("").dictionary_encode()
    distinct = encoded.dictionary.cast(pa.binary()).to_numpy(zero_copy_only=False)
    digests = map(xxhash.xxh64_intdigest, distinct, repeat(SPARK_HASH_SEED), strict=False)
    hashes = np.fromiter(digests, np.uint64, len(distinct)).view(np.int64)
    return hashes[encoded.indices.to_numpy()]


def combine_chunks(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `values` as one contiguous array, without a copy if it has a single chunk."""
    if not isinstance(values, pa.ChunkedArray):
        return values
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def mark_run_starts(*keys: np.ndarray) -> np.ndarray:
    """Return bool [n]: True for row 0 and where any of `keys` differs from the previous row."""
    starts = np.zeros(len(keys[0]), dtype=bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def split_by_code(rows: pa.Table, codes: np.ndarray) -> Iterator[tuple[int, pa.Table]]:
    """Yield each distinct value of the integer `codes` [n] with its rows, in their order."""
    if not rows.num_rows:
        return
    if (codes[1:] < codes[:-1]).any():
        offsets = codes - codes.min()
        # NumPy's stable sort is a radix sort for integers of up to 16 bits.
        order = np.argsort(offsets.astype(np.min_scalar_type(offsets.max())), kind="stable")
        rows, codes = rows.take(order), codes[order]
    starts = np.flatnonzero(mark_run_starts(codes))
    for start, stop in zip(starts, [*starts[1:], len(codes)], strict=True):
        yield int(codes[start]), rows.slice(start, stop - start)


def to_integers(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return timestamps as epoch microseconds, or dates as epoch days, in int64 [n]; null is -1."""
    integers = values.cast(pa.int32() if pa.types.is_date32(values.type) else pa.int64())
    return integers.fill_null(-1).to_numpy().astype(np.int64, copy=False)


def flatten_numbers(lists: pa.ChunkedArray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenated `lists` as float32, with `lengths[i]` NaNs for a null list."""
    values = np.full(lengths.sum(), np.nan, np.float32)
    is_present = np.repeat(lists.is_valid().to_numpy(), lengths) if lists.null_count else ...
    with np.errstate(over="ignore"):
        values[is_present] = pc.list_flatten(lists).to_numpy()
    return values


def sort_by_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the order [n] by the non-negative codes `groups`, then by `values`.

    Ties are in no defined order. Two SIMD sorts take a fraction of the time of `np.lexsort`.
    """
    order = np.argsort(values)
    return order[np.sort(groups[order] << 32 | np.arange(len(order))) & 0xFFFFFFFF]
