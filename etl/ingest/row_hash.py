"""The row hash, which with `ts` identifies a row for duplicate detection.

Hashes are stored in the lake, so any change to their values needs a format migration.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from etl.ingest.arrays import flatten_lists, to_mask
from etl.schemas import Table

# The time is the other half of the key. The columns of `Decision.record` are left out so that a row
# that an earlier format stored without them is still a duplicate.
_UNHASHED_COLUMNS = {
    *("ts", "day", "clock_us", "row_hash"),
    *("model", "rollout", "explore", "greedy_weights", "objectives"),
}
_BATCH_BYTES = 512 << 10  # so that the temporaries stay in the CPU cache
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_LIST_SEPARATOR, _NULL_ELEMENT = b"\xfe", b"\xff"  # bytes that UTF-8 never contains


def compute_row_hash(table: Table, rows: pa.Table) -> pa.Array:
    """Return an int64 hash [n] of each row's values. Null columns do not contribute."""
    hashes = np.zeros(len(rows), np.uint64)
    for name in table.columns:
        if name not in _UNHASHED_COLUMNS and rows[name].null_count < len(rows):
            # Zero, the hash of null, is a fixed point of both steps.
            hashes += _mix_bits(
                hash_column(rows[name]) * np.uint64(xxh3_64_intdigest(name.encode()) | 1)
            )
    return pa.array(hashes.view(np.int64))


def complete_rows(table: Table, rows: pa.Table) -> pa.Table:
    """Return `rows` in `table.arrow_schema`, with null for absent columns and with `row_hash`."""
    schema = table.arrow_schema
    columns = [
        rows[field.name] if field.name in rows.column_names else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    rows = pa.Table.from_arrays(columns, schema=schema)
    index = schema.get_field_index("row_hash")
    return rows.set_column(index, "row_hash", compute_row_hash(table, rows))


def hash_column(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a uint64 hash [n] of a string, number, list or map column, with 0 for null."""
    batch_rows = len(column) * _BATCH_BYTES // max(column.nbytes, 1) + 1
    batches = pa.table({"values": column}).to_batches(batch_rows)
    return np.concatenate([np.empty(0, np.uint64), *(_hash_values(b.column(0)) for b in batches)])


def _hash_values(values: pa.Array) -> np.ndarray:
    if values.null_count == len(values):
        return np.zeros(len(values), np.uint64)
    if pa.types.is_nested(values.type):
        hashes = _hash_lists(values)
    elif _is_number(values.type):
        hashes = _mix_bits(_to_bits(values) + _GOLDEN_GAMMA)
    else:
        hashes = _hash_strings(values.cast(pa.large_binary()))
    return hashes * to_mask(values.is_valid()) if values.null_count else hashes


def _hash_strings(values: pa.Array) -> np.ndarray:
    encoded = values.dictionary_encode()
    digests = map(xxh3_64_intdigest, encoded.dictionary.to_numpy(zero_copy_only=False))
    return np.fromiter(digests, np.uint64)[encoded.indices.fill_null(0).to_numpy()]


def _hash_lists(lists: pa.Array) -> np.ndarray:
    """A list of numbers is the sum of its (index, value) hashes, and a map of its entries'."""
    offsets, elements = flatten_lists(lists)
    if pa.types.is_struct(elements.type):
        keys, items = map(_hash_values, elements.flatten())
        terms = keys * _GOLDEN_GAMMA + items
    elif _is_number(elements.type):
        indices = np.arange(1, len(elements) + 1) - np.repeat(offsets[:-1], np.diff(offsets))
        terms = _mix_bits(_to_bits(elements)) + indices.view(np.uint64) * _GOLDEN_GAMMA
    else:
        texts = elements.cast(pa.binary()).fill_null(_NULL_ELEMENT)
        return _hash_strings(
            pc.binary_join(pa.ListArray.from_arrays(offsets, texts), _LIST_SEPARATOR)
        )
    sums = np.zeros(len(terms) + 1, np.uint64)
    np.cumsum(_mix_bits(terms), out=sums[1:])
    return np.diff(sums[offsets]) + _GOLDEN_GAMMA


def _is_number(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype)


def _to_bits(numbers: pa.Array) -> np.ndarray:
    # Null becomes NaN, and adding zero turns -0.0 into 0.0.
    floats = numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return (floats + 0.0).view(np.uint64)


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer, in place."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
