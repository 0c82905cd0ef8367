"""Committing staged files to a Delta table, with deltalake. Needs no JVM."""

import json
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, Schema
from deltalake.exceptions import CommitFailedError
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from etl.schemas import Table
from etl.table_comments import COLUMN_COMMENTS, TABLE_COMMENTS, USER_FEATURE_COMMENT
from etl.tables.snapshot import TableChange
from safro.errors import TransientError
from safro.lake import layout, storage
from safro.lake.delta_files import DataFile, read_footer

# A retry would commit on top of another writer's commit, which has not been inspected.
_COMMIT_PROPERTIES = CommitProperties(dict(layout.COMMIT_MARKER), max_commit_retries=0)


def create_table(location: str, table: Table, files: Sequence[DataFile]) -> int:
    """Create the table with `files`, and return its version."""
    create_table_with_add_actions(
        location,
        _build_schema(table),
        _build_add_actions(location, table, files),
        partition_by=list(table.partitions),
        description=TABLE_COMMENTS[table.name],
        configuration=_build_properties(table),
        storage_options=storage.get_delta_options(location),
        commit_properties=_COMMIT_PROPERTIES,
    )
    return 0


def commit_change(location: str, head: DeltaTable, change: TableChange) -> int:
    """Commit `change` directly after the loaded version of `head`, and return the new version."""
    table = change.table
    actions: list[AddAction | RemoveAction] = [
        *_build_add_actions(location, table, change.added),
        *(_build_remove_action(location, file) for file in change.removed),
    ]
    try:
        _complete_metadata(head, table)
        version = head.version()
        head.create_write_transaction(
            actions,
            "append",
            head.schema(),
            list(table.partitions),
            commit_properties=_COMMIT_PROPERTIES,
        )
    except CommitFailedError as error:
        raise TransientError(
            f"Cannot commit to the table `{table.name}`: {error}. Nothing was published; run again."
        ) from None
    return version + 1


def _build_schema(table: Table) -> Schema:
    comments = COLUMN_COMMENTS[table.name] | dict.fromkeys(
        table.user_features, USER_FEATURE_COMMENT
    )
    fields = (
        field.with_metadata({"comment": comments[field.name]}) for field in table.arrow_schema
    )
    return Schema.from_arrow(pa.schema(fields))


def _build_properties(table: Table) -> dict[str, str]:
    columns = ",".join(table.statistics_columns)
    return layout.TABLE_PROPERTIES | {"delta.dataSkippingStatsColumns": columns}


def _complete_metadata(head: DeltaTable, table: Table) -> None:
    """Add the columns, comments and properties that the table lacks. Overwrite nothing."""
    options: dict[str, Any] = {"commit_properties": _COMMIT_PROPERTIES}
    stored = {column.name: column.metadata for column in head.schema().fields}
    if missing := [column for column in _build_schema(table).fields if column.name not in stored]:
        head.alter.add_columns(missing, **options)
    metadata = head.metadata()
    for name, comment in COLUMN_COMMENTS[table.name].items():
        if name in stored and "comment" not in stored[name]:
            head.alter.set_column_metadata(name, {"comment": comment}, **options)
    if metadata.description is None:
        head.alter.set_table_description(TABLE_COMMENTS[table.name], **options)
    defaults = _build_properties(table).items()
    if unset := {key: value for key, value in defaults if key not in metadata.configuration}:
        head.alter.set_table_properties(unset, **options)


def _build_add_actions(location: str, table: Table, files: Sequence[DataFile]) -> list[AddAction]:
    with ThreadPoolExecutor(16) as pool:
        statistics = pool.map(partial(_read_statistics, table), files)
    return [
        AddAction(
            path=file.location.removeprefix(f"{location}/"),
            size=file.size,
            partition_values=_format_partition(file),
            modification_time=time.time_ns() // 1_000_000,
            data_change=True,
            stats=file_statistics,
        )
        for file, file_statistics in zip(files, statistics, strict=True)
    ]


def _read_statistics(table: Table, file: DataFile) -> str:
    """Return the file's Delta statistics, from those of its row groups."""
    footer = read_footer(file.location)
    minima, maxima, null_counts = {}, {}, {}
    for index in range(footer.num_columns):
        if (name := footer.schema.column(index).path) not in table.statistics_columns:
            continue
        groups = [footer.row_group(n).column(index) for n in range(footer.num_row_groups)]
        if not all(group.is_stats_set for group in groups):
            continue
        null_counts[name] = sum(group.statistics.null_count for group in groups)
        bounds = [b for group in groups for b in _get_bounds(group.statistics, table.columns[name])]
        if bounds and all(isinstance(bound, str) or math.isfinite(bound) for bound in bounds):
            minima[name], maxima[name] = min(bounds), max(bounds)
    ranges = {"minValues": minima, "maxValues": maxima, "nullCount": null_counts}
    return json.dumps({"numRecords": file.rows, **ranges})


def _get_bounds(statistics: pq.Statistics, sql_type: str) -> list[Any]:
    if not statistics.has_min_max:  # every value is null
        return []
    if (
        sql_type == "timestamp"
    ):  # Delta's statistics have milliseconds, so they are rounded outwards
        times_ms = (statistics.min_raw // 1000, -(-statistics.max_raw // 1000))
        times = (datetime.fromtimestamp(time_ms / 1000, UTC) for time_ms in times_ms)
        return [each.isoformat(timespec="milliseconds").replace("+00:00", "Z") for each in times]
    bounds = [statistics.min, statistics.max]
    return list(map(str, bounds)) if sql_type == "date" else bounds


def _build_remove_action(location: str, file: DataFile) -> RemoveAction:
    return RemoveAction(
        path=file.location.removeprefix(f"{location}/"),
        data_change=True,
        deletion_timestamp=time.time_ns() // 1_000_000,
        size=file.size,
        partition_values=_format_partition(file),
    )


def _format_partition(file: DataFile) -> dict[str, str | None]:
    return {name: None if value is None else str(value) for name, value in file.partition.items()}
