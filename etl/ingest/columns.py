"""One interface to the source's values, whether Arrow arrays or decoded JSON.

Fields are materialised on access, so a field that no mapping reaches costs nothing and its type
cannot fail a run.
"""

import ast
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from etl.ingest.arrays import (
    NESTED_VALUE,
    create_offsets,
    flatten_lists,
    format_text,
    is_text_type,
)
from etl.ingest.json_lines import MAX_JSON_KEYS, decode_json
from etl.ingest.text import decode_utf8

# The position of a column in a nested Arrow schema: a field index for each enclosing struct.
SchemaPath = tuple[int, ...]

_PUNCTUATION = re.compile(r"[\W_]+")


def normalize_column_name(name: str) -> str:
    """Return the form in which names are compared: `User ID`, `userId` and `user.id` are equal."""
    return _PUNCTUATION.sub("", name.lower())


class SourceColumn(ABC):
    """The values of one field, for every row of a batch or every element of a list field."""

    path: str  # dotted, for messages
    keys: list[str]  # the names of its child fields

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_child(self, index: int) -> SourceColumn:
        """Return the child field `keys[index]`."""

    @abstractmethod
    def explode_lists(self) -> tuple[np.ndarray, SourceColumn] | None:
        """Return list offsets [n + 1] and the elements, or None if no value is a list or map."""

    @abstractmethod
    def take_rows(self, indices: np.ndarray) -> SourceColumn:
        """Return the values at `indices`, with null at -1."""

    @abstractmethod
    def read_scalars(self, preferred_type: pa.DataType) -> pa.Array:
        """Return the values in their own type. JSON values get `preferred_type`, or else text."""

    @abstractmethod
    def read_objects(self) -> list[Any]:
        """Return the values as Python objects."""

    @abstractmethod
    def decode_text(self) -> SourceColumn:
        """Return the column with text that holds a JSON object or array decoded."""

    @property
    def is_nested(self) -> bool:
        """Whether the schema declares a struct, list or map. JSON has no schema."""
        return False

    def mark_used(self, is_number: bool = False) -> None:  # noqa: B027
        """Record that the whole column is needed, for column pruning."""

    @cached_property
    def key_indices(self) -> dict[str, list[int]]:
        """The indices in `keys` of each normalized name."""
        indices = defaultdict(list)
        for index, key in enumerate(self.keys):
            indices[normalize_column_name(key)].append(index)
        return dict(indices)

    def read_text(self) -> pa.Array:
        """Return the values as a string array."""
        return format_text(self.read_scalars(pa.string()))

    def _join_path(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key


class ArrowColumn(SourceColumn):
    """A column of Parquet, Delta, CSV or a DataFrame. `used_paths` collects what was read."""

    def __init__(
        self,
        values: pa.Array,
        path: str = "",
        schema_path: SchemaPath = (),
        used_paths: dict[SchemaPath, bool] | None = None,
    ) -> None:
        self._values = values
        self._schema_path = schema_path
        self.path = path
        self.used_paths = {} if used_paths is None else used_paths
        self.keys = [field.name for field in values.type] if pa.types.is_struct(values.type) else []

    def __len__(self) -> int:
        return len(self._values)

    @property
    def is_nested(self) -> bool:
        return pa.types.is_nested(self._values.type)

    def mark_used(self, is_number: bool = False) -> None:
        self.used_paths[self._schema_path] = is_number or self.used_paths.get(
            self._schema_path, False
        )

    def get_child(self, index: int) -> SourceColumn:
        values = self._values
        child = values.flatten()[index] if values.null_count else values.field(index)
        path = self._join_path(self.keys[index])
        return ArrowColumn(child, path, (*self._schema_path, index), self.used_paths)

    def explode_lists(self) -> tuple[np.ndarray, SourceColumn] | None:
        if not self.is_nested or pa.types.is_struct(self._values.type):
            return None
        offsets, elements = flatten_lists(self._values)
        return offsets, self._with_values(elements)

    def take_rows(self, indices: np.ndarray) -> SourceColumn:
        return self._with_values(self._values.take(pa.array(indices, mask=indices < 0)))

    def read_scalars(self, preferred_type: pa.DataType) -> pa.Array:
        self.mark_used(is_number=preferred_type == pa.float64())
        values = self._values
        if self.is_nested:
            return pa.repeat(NESTED_VALUE, len(values))
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if isinstance(values.type, pa.JsonType):
            values = values.storage
        return _repair_utf8(values.cast(pa.string())) if is_text_type(values.type) else values

    def read_objects(self) -> list[Any]:
        return self._values.to_pylist()

    def decode_text(self) -> SourceColumn:
        if self.is_nested:
            return self
        return JsonColumn(self.read_text().to_pylist(), self.path).decode_text()

    def _with_values(self, values: pa.Array) -> SourceColumn:
        return ArrowColumn(values, self.path, self._schema_path, self.used_paths)


class JsonColumn(SourceColumn):
    """Decoded JSON values, whose types may differ from row to row."""

    def __init__(self, values: list[Any], path: str = "") -> None:
        self._values = values
        self.path = path

    def __len__(self) -> int:
        return len(self._values)

    @cached_property
    def _types(self) -> set[type]:
        return set(map(type, self._values))

    @cached_property
    def _objects(self) -> list[dict[str, Any]]:
        if self._types == {dict}:
            return self._values
        return [value if type(value) is dict else {} for value in self._values]

    @cached_property
    def keys(self) -> list[str]:  # type: ignore[override]
        if dict not in self._types:
            return []
        keys: Iterable[str] = self._objects[0]
        key_count = len(set().union(*self._objects))  # the fastest way, but it loses the order
        if key_count > MAX_JSON_KEYS:
            keys = dict(Counter(chain.from_iterable(self._objects)).most_common())
        elif key_count > len(self._objects[0]):
            keys = dict.fromkeys(chain.from_iterable(self._objects))
        return [key for key in keys if type(key) is str]

    def get_child(self, index: int) -> SourceColumn:
        key = self.keys[index]
        return JsonColumn(list(map(dict.get, self._objects, repeat(key))), self._join_path(key))

    def explode_lists(self) -> tuple[np.ndarray, SourceColumn] | None:
        if list not in self._types:
            return None
        lists = [value if type(value) is list else () for value in self._values]
        offsets = create_offsets(np.fromiter(map(len, lists), np.int64, len(lists)))
        return offsets, JsonColumn(list(chain.from_iterable(lists)), self.path)

    def take_rows(self, indices: np.ndarray) -> SourceColumn:
        values = [*self._values, None]
        return JsonColumn(list(map(values.__getitem__, indices.tolist())), self.path)

    def read_scalars(self, preferred_type: pa.DataType) -> pa.Array:
        try:
            return pa.array(self._values, preferred_type)
        except pa.ArrowException, OverflowError, UnicodeError:
            return pa.array(map(_format_json_value, self._values), pa.string())

    def read_objects(self) -> list[Any]:
        return self._values

    def decode_text(self) -> SourceColumn:
        if str not in self._types:
            return self
        values = [_decode_nested_text(v) if type(v) is str else v for v in self._values]
        return JsonColumn(values, self.path)

    def find_undecodable(self) -> np.ndarray:
        """Return a mask of the values for which `decode_text` failed."""
        return np.array([value is NESTED_VALUE for value in self._values], bool)


def _format_json_value(value: Any) -> str | None:
    if value is None:
        return None
    if type(value) is str:  # may hold an unpaired surrogate
        return value if value.isascii() else decode_utf8(value.encode(errors="surrogatepass"))
    if type(value) is bool:
        return "true" if value else "false"
    if type(value) in (int, float):
        return str(value) if value == value else None
    return NESTED_VALUE


def _decode_nested_text(text: str) -> Any:
    if not text.lstrip().startswith(("{", "[")):
        return text
    try:
        return decode_json(text)
    except ValueError:
        pass
    try:  # pandas writes a list of dicts to CSV as a Python literal
        return ast.literal_eval(re.sub(r"(?<=': )nan\b", "None", text.strip()))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return NESTED_VALUE


def _repair_utf8(texts: pa.Array) -> pa.Array:
    """Parquet readers do not validate string columns."""
    try:
        texts.validate(full=True)
    except pa.ArrowInvalid:
        values = texts.view(pa.binary()).to_pylist()
        return pa.array([v if v is None else decode_utf8(v) for v in values], pa.string())
    return texts
