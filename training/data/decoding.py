"""The TransformSpec with which Petastorm's workers turn the packed columns into arrays."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from training.data.petastorm_adapter import import_petastorm

# The element type of each packed column. Those of the second group have a row for each candidate.
_VECTOR_TYPES = {"history": np.float32, "weights": np.float32, "feedback_totals": np.float32}
_CANDIDATE_TYPES = {"scores": np.float32, "feedback": np.float32, "positions": np.int32}
_PACKED_TYPES = _VECTOR_TYPES | _CANDIDATE_TYPES


def create_transform_spec(schema_fields: Sequence[str] | None, next_spec: Any = None) -> Any:
    """Return a TransformSpec that applies `decode_rows`, and then the TransformSpec `next_spec`.

    `schema_fields` are the regular expressions that select the reader's columns.
    """
    petastorm = import_petastorm()
    next_spec = next_spec or petastorm.TransformSpec()
    replaced = {*next_spec.removed_fields, *(field[0] for field in next_spec.edit_fields)}
    decoded_fields = [
        (name, dtype, (None,), False)
        for name, dtype in _PACKED_TYPES.items()
        if name not in replaced and any(re.fullmatch(p, name) for p in schema_fields or [name])
    ]
    return petastorm.TransformSpec(
        (lambda rows: next_spec.func(decode_rows(rows))) if next_spec.func else decode_rows,
        [*decoded_fields, *next_spec.edit_fields],
        next_spec.removed_fields or None,
        next_spec.selected_fields,
    )


def decode_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with a flat array in place of each packed value, and `day` as datetime64."""
    columns = {
        name: pd.arrays.ArrowExtensionArray(_unpack_column(rows[name]))
        for name in _PACKED_TYPES
        if name in rows
    }
    if "day" in rows:
        columns["day"] = pa.array(rows["day"], pa.date32()).to_numpy(zero_copy_only=False)
    return rows.assign(**columns)


def _unpack_column(column: pd.Series) -> pa.Array:
    values = np.frombuffer(b"".join(column), _PACKED_TYPES[column.name])
    offsets = np.cumsum([0, *map(len, column)]) // values.itemsize
    # Petastorm stacks a list column into a matrix, and leaves a large list as one array a row.
    array_type = pa.ListArray if column.name in _VECTOR_TYPES else pa.LargeListArray
    return array_type.from_arrays(offsets, values)
