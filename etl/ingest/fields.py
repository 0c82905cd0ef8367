"""Resolving canonical column names to source fields through `input.columns`."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.ingest.arrays import coalesce_arrays, to_mask
from etl.ingest.columns import ArrowColumn, SourceColumn, normalize_column_name
from etl.ingest.json_lines import MAX_JSON_KEYS
from safro.errors import LogFormatError
from safro.identity import NULL_MARKERS, map_distinct_values, normalize_ids

# Canonical name: the source paths to try, in order. No path means that the column is ignored.
ColumnMapping = Mapping[str, Sequence[str]]

_MAX_LISTED_PATHS = 100
_MAX_DEPTH = 4
_NAME_PATTERNS = {
    "user_id": "user|anon|uid|client|visitor",
    "ts": "time|date",
    "query": "query|term",
}
# GA4 stores a parameter in one of these fields of its `value`.
_TYPED_VALUE_KEYS = ("string_value", "int_value", "double_value", "float_value")


class FieldResolver:
    """Finds fields among the children of `roots`, and records the canonical names it resolved."""

    def __init__(
        self,
        roots: Sequence[SourceColumn],
        mapping: ColumnMapping,
        source_name: str,
        resolved_names: set[str] | None = None,
    ) -> None:
        self._roots = roots
        self._mapping = mapping
        self.source_name = source_name
        self.row_count = len(roots[0])
        self.resolved_names = set() if resolved_names is None else resolved_names

    def enter_elements(self, elements: SourceColumn) -> FieldResolver:
        """Return a resolver for a list's elements. Paths may include the list's own path."""
        prefix = re.compile(rf"^{re.escape(elements.path)}(\[\])?\.", re.IGNORECASE)
        mapping = {
            name: [prefix.sub("", path) for path in paths] for name, paths in self._mapping.items()
        }
        return FieldResolver([elements], mapping, self.source_name, self.resolved_names)

    def find_columns(self, name: str) -> list[SourceColumn]:
        """Return the source columns of a canonical name. A row's first non-null value counts."""
        columns = [
            column
            for path in self._mapping.get(name, [name])
            for root in self._roots
            for column in self._resolve_path(root, path, name)
        ]
        if columns:
            self.resolved_names.add(name)
        return columns

    def find_scalar_columns(self, name: str) -> list[SourceColumn]:
        """Return `find_columns(name)`, after checking that none is declared as nested."""
        columns = self.find_columns(name)
        for column in columns:
            if column.is_nested:
                raise LogFormatError(
                    f"{column.path} in {self.source_name} is a struct, list or map, but {name} "
                    f"requires one value per row. Map a field within it, such as {column.path}.id."
                )
        return columns

    def read_text(self, name: str) -> pa.Array:
        """Return a field as a string array, all null if the source lacks it."""
        return self.coalesce_columns(
            [column.read_text() for column in self.find_scalar_columns(name)]
        )

    def read_ids(self, name: str, null_markers: Collection[str] = NULL_MARKERS) -> pa.Array:
        """Return a field as normalized ids, all null if the source lacks it."""
        return self.coalesce_columns(self.read_id_columns(name, null_markers))

    def read_id_columns(self, name: str, null_markers: Collection[str]) -> list[pa.Array]:
        """Return the normalized ids in each source column of a field, the preferred one first."""
        scalars = (column.read_scalars(pa.string()) for column in self.find_scalar_columns(name))
        return [normalize_ids(values, null_markers) for values in scalars]

    def find_prefixed_columns(
        self, prefix: str, normalize_suffix: Callable[[str], str]
    ) -> dict[str, list[SourceColumn]]:
        """Return the columns named or mapped as `<prefix>_<suffix>`, by normalized suffix."""
        pattern = re.compile(rf"\s*({prefix})(?:[ _.-]+(.*\S))?\s*", re.IGNORECASE | re.DOTALL)
        columns: dict[str, list[SourceColumn]] = {}
        for name in self._mapping:
            match = pattern.fullmatch(name)
            if match and match[2] and (mapped := self.find_columns(name)):
                columns[normalize_suffix(match[2])] = mapped
        reserved = {
            normalize_column_name(path)
            for name, paths in self._mapping.items()
            for path in (name, *paths)
        }
        unmapped = (
            leaf
            for root in self._roots
            for index, key in enumerate(root.keys)
            if pattern.fullmatch(key)
            for leaf in _iterate_leaves(root.get_child(index), key, _MAX_DEPTH)
        )
        limit = None if isinstance(self._roots[0], ArrowColumn) else MAX_JSON_KEYS
        for path, column in islice(unmapped, limit):
            match = pattern.fullmatch(path)
            if match and match[2] and normalize_column_name(path) not in reserved:
                # An upper-case header says nothing about the case of the suffix.
                suffix = match[2] if match[1] == prefix else match[2].lower()
                columns.setdefault(normalize_suffix(suffix), []).append(column)
        return columns

    def list_paths(self) -> list[str]:
        """Return the first paths of the source's fields, for error messages."""
        paths = (path for root in self._roots for path in _iterate_paths(root))
        return list(islice(paths, _MAX_LISTED_PATHS))

    def coalesce_columns(self, arrays: list[pa.Array]) -> pa.Array:
        """Return each row's first non-null string in `arrays`, of which there may be none."""
        return coalesce_arrays(arrays) if arrays else pa.nulls(self.row_count, pa.string())

    def _resolve_path(self, root: SourceColumn, path: str, name: str) -> list[SourceColumn]:
        """A schema must name one column. JSON rows may each spell a key differently."""
        has_schema = isinstance(root, ArrowColumn)
        if has_schema and root.keys.count(path) == 1:
            return [root.get_child(root.keys.index(path))]
        matches = list(_match_path(root, path))
        exact = [match for match in matches if match.path == f"{root.path}.{path}".lstrip(".")]
        if not has_schema:
            return exact + [match for match in matches if match not in exact]
        matches = exact or matches
        if len({match.path for match in matches}) > 1 or root.keys.count(path) > 1:
            raise LogFormatError(
                f"{self.source_name} has {len(matches)} columns that match {name}: "
                f"{', '.join(match.path for match in matches)}. Rename one, or map the exact name."
            )
        return matches


def _match_path(parent: SourceColumn, path: str) -> Iterator[SourceColumn]:
    """Yield the descendants of `parent` whose path equals `path` after normalization."""
    target = normalize_column_name(path)
    for index in parent.key_indices.get(target, ()):
        if target or parent.keys[index] == path:
            yield parent.get_child(index)
    for split in range(1, len(path)):
        if not path[split].isalnum() or path[split - 1].isalnum():
            continue  # a child's name starts after punctuation
        head, tail = path[:split], path[split:]
        for index in parent.key_indices.get(normalize_column_name(head), ()):
            child = parent.get_child(index)
            if head.endswith("."):
                child = child.decode_text()
                yield from _look_up_entry(child, tail)
            yield from _match_path(child, tail)


def _look_up_entry(column: SourceColumn, path: str) -> Iterator[SourceColumn]:
    """Yield the value that `path` names in a map, or in an array of name/value objects."""
    if not (exploded := column.explode_lists()):
        return
    offsets, entries = exploded
    name_indices = entries.key_indices.get("key") or entries.key_indices.get("name")
    if not name_indices or "value" not in entries.key_indices:
        return
    column.mark_used()
    values = entries.get_child(entries.key_indices["value"][0])
    head, _, tail = path.partition(".")
    name, field = (head, tail.removeprefix("value.")) if values.keys else (path, "")
    names = map_distinct_values(
        entries.get_child(name_indices[0]).read_text(), normalize_column_name
    )
    matches = np.flatnonzero(to_mask(pc.equal(names, normalize_column_name(name))))[::-1]
    indices = np.full(len(column), -1)
    indices[np.searchsorted(offsets, matches, side="right") - 1] = matches  # the first one wins
    if field:
        candidates = list(_match_path(values, field))
    else:
        typed = [match for key in _TYPED_VALUE_KEYS for match in _match_path(values, key)]
        candidates = typed or [values]
    for candidate in candidates:
        value = candidate.take_rows(indices)
        value.path = f"{column.path}.{path}"
        yield value


def _iterate_leaves(
    column: SourceColumn, path: str, depth: int
) -> Iterator[tuple[str, SourceColumn]]:
    if not (column.is_nested and column.keys):
        yield path, column
    for index, key in enumerate(column.keys if depth else ()):
        yield from _iterate_leaves(column.get_child(index), f"{path}.{key}", depth - 1)


def _iterate_paths(parent: SourceColumn) -> Iterator[str]:
    """Breadth first, so that a wide nested object cannot hide the top-level names."""
    level = [parent]
    for _ in range(_MAX_DEPTH):
        children = [
            column.get_child(index)
            for column in level[:_MAX_LISTED_PATHS]
            for index in range(min(len(column.keys), _MAX_LISTED_PATHS))
        ][:_MAX_LISTED_PATHS]
        yield from (child.path for child in children)
        level = [exploded[1] if (exploded := c.explode_lists()) else c for c in children]


def create_missing_columns_error(
    source_name: str,
    expected: ColumnMapping,
    missing: Collection[str],
    source_paths: Iterable[str],
    section: str,
) -> LogFormatError:
    """Return an error that lists the source's columns and suggests a mapping for `missing`."""
    paths = [path for path in source_paths if path]
    configured = {name: next(iter(options), name) for name, options in expected.items()}
    suggested = configured | {name: _guess_path(name, configured[name], paths) for name in missing}
    mapping = ", ".join(
        f"{name} = {json.dumps(path, ensure_ascii=False)}" for name, path in suggested.items()
    )
    return LogFormatError(
        f"{source_name} has no column {' or '.join(configured[name] for name in missing)}. "
        f"Its columns are: {', '.join(paths[:_MAX_LISTED_PATHS])}.\n"
        f"Map the columns in the settings file, for example:\n"
        f"  [{section}]\n  columns = {{ {mapping} }}"
    )


def _guess_path(name: str, configured_path: str, paths: list[str]) -> str:
    pattern = _NAME_PATTERNS.get(name, normalize_column_name(name))
    likely = [path for path in paths if re.search(pattern, normalize_column_name(path))]
    return find_similar_path(configured_path, paths) or min(likely, key=len, default="...")


def find_similar_path(path: str, source_paths: Iterable[str]) -> str | None:
    """Return the source path of which `path` is a likely misspelling."""
    spellings = {s: full for full in source_paths for s in (full.partition(".")[2], full)}
    matches = difflib.get_close_matches(path, spellings, n=1, cutoff=0.8)
    return spellings[matches[0]] if matches else None
