"""The published files of a lake's Delta tables, and staged changes to them. Needs no JVM."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date

from etl.schemas import Table
from safro.lake import storage
from safro.lake.delta_files import DataFile, list_data_files
from safro.lake.manifest import Manifest


@dataclass(frozen=True)
class TableChange:
    """Staged files to add to a table, and published files to remove from it."""

    table: Table
    added: Sequence[DataFile] = ()
    removed: Sequence[DataFile] = ()
    expected_row_count: int | None = None  # of `added`, as an earlier job counted; None: not 0
    first_day: date = date.min  # of a derived table: `added` covers every day from it


@dataclass(frozen=True)
class LakeUpdate:
    """Staged changes, and the manifest that publishes them once it has their table versions."""

    manifest: Manifest
    changes: Sequence[TableChange]
    # Named totals, with parts that must add up to them.
    row_sums: Mapping[str, tuple[int, Sequence[int]]] = field(default_factory=dict)
    # Changes that only remove rows, which were validated when they were published.
    removals: Sequence[TableChange] = ()


class LakeSnapshot:
    """The tables of the lake at `lake`, at the `versions` that one manifest names."""

    def __init__(self, lake: str, versions: Mapping[str, int]) -> None:
        self.lake = lake
        self.versions = dict(versions)
        self._files: dict[str, list[DataFile]] = {}

    def __contains__(self, table: Table) -> bool:
        return table.name in self.versions

    def list_files(
        self, table: Table, first_day: date | None = None, last_day: date | None = None
    ) -> list[DataFile]:
        """Return the files of `table`, none if it does not exist; see `select_days`."""
        if table not in self:
            return []
        if table.name not in self._files:
            location = storage.join_path(self.lake, table.name)
            self._files[table.name] = list_data_files(location, self.versions[table.name])
        return select_days(self._files[table.name], first_day, last_day)

    def list_changed_files(self, table: Table, changes: Iterable[TableChange]) -> list[DataFile]:
        """Return the files that `table` has once the staged `changes` are committed."""
        files = self.list_files(table)
        for change in (change for change in changes if change.table == table):
            files = [*exclude_files(files, change.removed), *change.added]
        return files


def select_days(
    files: Iterable[DataFile], first_day: date | None = None, last_day: date | None = None
) -> list[DataFile]:
    """Return the `files` whose `day` is in the inclusive range. Any bound excludes a null day."""
    if first_day is None and last_day is None:
        return list(files)
    first_day, last_day = first_day or date.min, last_day or date.max
    return [f for f in files if (day := f.partition["day"]) and first_day <= day <= last_day]


def exclude_files(files: Iterable[DataFile], excluded: Iterable[DataFile]) -> list[DataFile]:
    """Return the `files` that are not in `excluded`."""
    locations = {file.location for file in excluded}
    return [file for file in files if file.location not in locations]
