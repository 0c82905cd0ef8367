"""Listing the published files of a lake's Delta tables, and committing changes. Needs no JVM."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from deltalake import DeltaTable, Schema
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from etl.schemas import ALL_TABLES, Table
from safro.lake import layout, storage
from safro.lake.delta_files import DataFile, list_data_files, open_delta_table, read_commit_times


@dataclass(frozen=True)
class TableChange:
    """Staged files to add to a table, and published files to remove from it."""

    table: Table
    added: Sequence[DataFile] = ()
    removed: Sequence[DataFile] = ()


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

    def commit_changes(self, changes: Iterable[TableChange]) -> dict[str, int]:
        """Make one Delta commit per changed table, and return the versions for the next manifest.

        A table that does not exist is created. The commits of a run that crashed before its
        manifest are reverted, in every table. The caller must hold the lake's lock.
        """
        changed = {change.table.name: change for change in changes}
        versions = {}
        for table in ALL_TABLES:
            if table.name in changed or table in self:
                versions[table.name] = self._commit_change(
                    changed.get(table.name, TableChange(table))
                )
        return dict(sorted(versions.items()))

    def _commit_change(self, change: TableChange) -> int:
        table = change.table
        location = storage.join_path(self.lake, table.name)
        head_version = max(read_commit_times(location), default=None)
        is_head_published = table in self and head_version == self.versions[table.name]
        if is_head_published and not change.added and not change.removed:
            return self.versions[table.name]
        if head_version is None:
            _create_table(location, table, change.added)
            return 0
        published = self.list_files(table)
        head = published if is_head_published else list_data_files(location, head_version)
        target = [*exclude_files(published, change.removed), *change.added]
        actions: list[AddAction | RemoveAction] = [
            *(_to_add_action(location, file) for file in exclude_files(target, head)),
            *(_to_remove_action(location, file) for file in exclude_files(head, target)),
        ]
        delta_table = open_delta_table(location)
        _add_missing_columns(delta_table, table)
        if actions:
            schema = delta_table.schema()
            delta_table.create_write_transaction(actions, "append", schema, list(table.partitions))
        return max(read_commit_times(location))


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


def _create_table(location: str, table: Table, files: Sequence[DataFile]) -> None:
    create_table_with_add_actions(
        location,
        Schema.from_arrow(table.arrow_schema),
        [_to_add_action(location, file) for file in files],
        partition_by=list(table.partitions),
        configuration=layout.TABLE_PROPERTIES,
        storage_options=storage.get_delta_options(location),
    )


def _add_missing_columns(delta_table: DeltaTable, table: Table) -> None:
    """Extend the schema of a table that an earlier format created."""
    existing = {column.name for column in delta_table.schema().fields}
    columns = Schema.from_arrow(table.arrow_schema).fields
    if missing := [column for column in columns if column.name not in existing]:
        delta_table.alter.add_columns(missing)


def _to_add_action(location: str, file: DataFile) -> AddAction:
    return AddAction(
        path=file.location.removeprefix(f"{location}/"),
        size=file.size,
        partition_values=_format_partition(file),
        modification_time=time.time_ns() // 1_000_000,
        data_change=True,
        stats=json.dumps({"numRecords": file.rows}),
    )


def _to_remove_action(location: str, file: DataFile) -> RemoveAction:
    return RemoveAction(
        path=file.location.removeprefix(f"{location}/"),
        data_change=True,
        deletion_timestamp=time.time_ns() // 1_000_000,
        size=file.size,
        partition_values=_format_partition(file),
    )


def _format_partition(file: DataFile) -> dict[str, str | None]:
    return {name: None if value is None else str(value) for name, value in file.partition.items()}
