"""Deleting the data files and log entries of table versions that are no longer needed."""

import re
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import NamedTuple

from etl.schemas import ALL_TABLES
from etl.tables.ownership import (
    get_data_file,
    identify_table,
    is_delta_file,
    is_staged_file,
    list_content_files,
)
from safro.lake import layout, storage
from safro.lake.delta_files import (
    find_equal_version,
    list_table_files,
    open_delta_table,
    read_commit,
    read_commit_times,
)
from safro.lake.manifest import Manifest


class DeletionTotals(NamedTuple):
    file_count: int
    byte_count: int


def delete_unreferenced_files(
    lake: str, manifest: Manifest, kept_versions: Mapping[str, Collection[int]], cutoff: datetime
) -> DeletionTotals:
    """Delete the data files of no published, later or kept version. Return the totals.

    Another writer's file stays if it is newer than `cutoff`, since it may be about to be committed.
    Delta's VACUUM would also delete files that the table never had.
    """
    file_count = byte_count = 0
    for table in ALL_TABLES:
        location, published = storage.join_path(lake, table.name), manifest.tables.get(table.name)
        is_own = published is not None or identify_table(location)
        if is_own is False or not (contents := list_content_files(location)):
            continue
        referenced = set()
        if published is not None:
            kept = kept_versions.get(table.name, ())
            versions = {v for v in read_commit_times(location) if v >= published or v in kept}
            versions |= {published, *(find_equal_version(location, v) for v in versions)}
            for version in versions:
                head = open_delta_table(location, version)
                referenced |= {file.location for file in list_table_files(location, head)}
        elif is_own:  # never published, and its log would name the deleted files
            storage.delete_path(storage.join_path(location, layout.DELTA_LOG))
        files = [
            file
            for file, info in contents.items()
            if get_data_file(file) not in referenced
            and (
                is_staged_file(file)
                or (is_own and info.mtime <= cutoff and is_delta_file(location, table, file))
            )
        ]
        storage.delete_files(sorted(files))  # a checksum sorts first, so it is never orphaned
        file_count += sum(file == get_data_file(file) for file in files)
        byte_count += sum(contents[file].size for file in files)
    return DeletionTotals(file_count, byte_count)


def delete_foreign_commits(location: str, published: int, pinned_versions: Collection[int]) -> None:
    """Trim the log to `published` if it has another writer's statement, which may quote an id."""
    commits = (read_commit(location, version) for version in read_commit_times(location))
    if any(commit.changes_rows and not commit.is_own for commit in commits):
        trim_delta_log(location, published, pinned_versions, min_commit_count=1)


def trim_delta_log(
    location: str,
    first_version: int,
    pinned_versions: Collection[int],
    min_commit_count: int = 10,  # fewer are not worth a checkpoint
) -> None:
    """Delete the log entries before `first_version`, except those of `pinned_versions`."""
    older_versions = {version for version in read_commit_times(location) if version < first_version}
    expired_versions = older_versions.difference(pinned_versions)
    if len(expired_versions) < min_commit_count:
        return
    # In ascending order, so that `_last_checkpoint` ends up naming one that stays longest.
    for version in sorted({*(older_versions - expired_versions), first_version}):
        open_delta_table(location, version).create_checkpoint()
    entries = storage.walk_files(storage.join_path(location, layout.DELTA_LOG))
    storage.delete_files(
        file
        for file, info in entries
        if (match := re.match(r"\.?(\d{20})\.", info.base_name))
        and int(match[1]) in expired_versions
    )
