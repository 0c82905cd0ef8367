"""Deleting the data files and log entries of table versions that are no longer needed."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from etl.tables.ownership import get_data_file, scan_table_directory
from safro.lake import layout, storage
from safro.lake.delta_files import list_data_files, open_delta_table, read_commit_times
from safro.lake.manifest import Manifest

MIN_COMMITS_TO_TRIM = 10  # fewer are not worth a checkpoint


class DeletionTotals(NamedTuple):
    file_count: int
    byte_count: int


def delete_unreferenced_files(
    lake: str, manifest: Manifest, kept_versions: Mapping[str, Collection[int]]
) -> DeletionTotals:
    """Delete SaFRO's data files that are in no published or kept version. Return the totals.

    Delta's VACUUM goes by age alone, and also deletes files that the table never had.
    """
    file_count = byte_count = 0
    for name in layout.TABLE_NAMES:
        location = storage.join_path(lake, name)
        directory = scan_table_directory(location)
        if not directory.own_files:
            continue
        versions = read_commit_times(location).keys() & set(kept_versions.get(name, ()))
        if name in manifest.tables:
            versions.add(manifest.tables[name])
        referenced = {f.location for v in versions for f in list_data_files(location, v)}
        files = [file for file in directory.own_files if get_data_file(file) not in referenced]
        if name not in manifest.tables and not versions:
            # The log of a table that was never published would name the deleted files.
            storage.delete_path(storage.join_path(location, layout.DELTA_LOG))
        storage.delete_files(sorted(files))  # a checksum sorts first, so it is never orphaned
        file_count += sum(file == get_data_file(file) for file in files)
        byte_count += sum(directory.own_files[file].size for file in files)
    return DeletionTotals(file_count, byte_count)


def trim_delta_log(location: str, first_version: int, pinned_versions: Collection[int]) -> None:
    """Delete the log entries before `first_version`, except those of `pinned_versions`.

    Call it after `delete_unreferenced_files`, which needs the log to recognise old files.
    """
    older_versions = {version for version in read_commit_times(location) if version < first_version}
    expired_versions = older_versions.difference(pinned_versions)
    if len(expired_versions) < MIN_COMMITS_TO_TRIM:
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
