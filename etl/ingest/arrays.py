"""Small Arrow and NumPy operations that the parsers share."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safro.identity import decode_bytes, map_distinct_values

# Unicode noncharacters that mark a bad value inside a string array, so that its row is rejected.
INVALID_BYTES = "\uffff"  # replaces bytes that are invalid in the file's encoding
NESTED_VALUE = "\ufffe"  # replaces a JSON object or array where a scalar is required


def is_text_type(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def format_text(values: pa.Array) -> pa.Array:
    """Return scalars of any type as a string array. Whole floats have no fraction."""
    is_binary = values.type in (pa.binary(), pa.large_binary(), pa.binary_view())
    if is_binary or pa.types.is_fixed_size_binary(values.type):
        return map_distinct_values(values, decode_bytes)
    if values.type == pa.float32():  # through text, so that 0.1 stays 0.1
        values = values.cast(pa.string()).cast(pa.float64())
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        return map_distinct_values(values, _format_number)
    if isinstance(values, pa.ExtensionArray):
        return map_distinct_values(values, str)
    return values.cast(pa.string())


def _format_number(number: float) -> str | None:
    if number != number:
        return None
    return str(int(number)) if abs(number) < 1e20 and number == int(number) else str(number)


def to_mask(values: pa.Array) -> np.ndarray:
    """Return a boolean array as a NumPy mask, with False for null."""
    return values.fill_null(False).to_numpy(zero_copy_only=False)


def match_pattern(texts: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the values in which the RE2 `pattern` matches."""
    return to_mask(pc.match_substring_regex(texts, pattern))


def find_substring(texts: pa.Array, substring: str) -> np.ndarray:
    """Return a mask of the values that contain `substring`. Fast where none does."""
    data = texts.buffers()[2]
    if data is None or substring.encode() not in data.to_pybytes():
        return np.zeros(len(texts), bool)
    return to_mask(pc.match_substring(texts, substring))


def coalesce_arrays(arrays: Sequence[pa.Array]) -> pa.Array:
    """Return the first non-null value of each row."""
    result = arrays[0]
    for other in arrays[1:]:
        if result.null_count and other.null_count < len(other):
            indices = np.arange(len(result)) + len(result) * to_mask(result.is_null())
            result = pa.concat_arrays([result, other]).take(indices)
    return result


def create_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the int32 list offsets [n + 1] of `lengths` [n]."""
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def reduce_any(mask: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return, for each list [n], whether `mask` [elements] is set for any of its elements."""
    if not mask.any():
        return np.zeros(len(offsets) - 1, bool)
    return np.diff(create_offsets(mask)[offsets]) > 0


def create_lists(offsets: np.ndarray, values: pa.Array) -> pa.Array:
    """Return a list array in which a list with no non-null element is null."""
    is_present = np.diff(offsets) > 0
    if values.null_count:
        is_present = reduce_any(to_mask(values.is_valid()), offsets)
    dtype = pa.list_(pa.field("element", values.type))
    return pa.ListArray.from_arrays(offsets, values, dtype, mask=pa.array(~is_present))


def create_map(columns: Mapping[str, pa.Array]) -> pa.Array:
    """Return a map array of each row's non-null values by sorted name; null if it has none."""
    names = sorted(columns)
    is_present = np.column_stack([to_mask(columns[name].is_valid()) for name in names])
    row_indices, name_indices = np.nonzero(is_present)
    values = pa.concat_arrays([columns[name] for name in names])
    entry_counts = is_present.sum(axis=1)
    return pa.MapArray.from_arrays(
        create_offsets(entry_counts),
        pa.array(names, pa.string()).take(name_indices),
        values.take(name_indices * len(is_present) + row_indices),
        mask=pa.array(entry_counts == 0),
    )


def flatten_lists(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return the offsets [n + 1] and elements of a list or map array. Null lists are empty."""
    if pa.types.is_map(lists.type):
        entry_type = pa.struct([lists.type.key_field, lists.type.item_field])
        lists = lists.view(pa.list_(pa.field("entries", entry_type, nullable=False)))
    return create_offsets(pc.list_value_length(lists).fill_null(0).to_numpy()), lists.flatten()
