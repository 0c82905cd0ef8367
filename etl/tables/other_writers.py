"""What to do with the commits that follow a table's published version.

Maintenance changes no row, and is adopted. The commits of a SaFRO run that crashed before its
manifest are reverted. Another writer's change of rows is never undone: it stops the command.
"""

from collections.abc import Sequence
from typing import NamedTuple

from deltalake import DeltaTable

from etl.schemas import Table
from etl.tables.features import check_features
from etl.tables.snapshot import TableChange, exclude_files
from safro.errors import LakeStateError
from safro.lake import storage
from safro.lake.delta_files import (
    DataFile,
    iter_commits,
    list_data_files,
    list_table_files,
    open_delta_table,
)


class TableHead(NamedTuple):
    """A table's newest version, compared with its published one."""

    table: DeltaTable
    change: TableChange | None = None  # reverts a crashed run, or marks an accepted change
    foreign_change: str | None = None  # says why the rows differ, if they cannot be reverted


def inspect_head(location: str, table: Table, published: int) -> TableHead:
    """Return the newest version of the table at `location`, or raise if it cannot be written."""
    head = open_delta_table(location)
    check_features(table.name, head)
    commits = [c for c in iter_commits(location, published) if c.version <= head.version()]
    changes = [commit for commit in commits if commit.changes_rows]
    cause = None
    if foreign := next((commit for commit in changes if not commit.is_own), None):
        cause = f"Another writer changed its rows in commit {foreign.version} ({foreign.operation})"
    elif published + len(commits) != head.version():
        cause = f"Its log no longer leads from version {published} to version {head.version()}"
    elif changes:
        files, expected = list_table_files(location, head), list_data_files(location, published)
        added, removed = exclude_files(expected, files), exclude_files(files, expected)
        if not _find_missing_files(location, added):
            return TableHead(head, TableChange(table, added, removed))
        cause = f"Commit {changes[0].version} was never published, and VACUUM made it irreversible"
    if any(commit.changes_files for commit in commits) and (
        missing := _find_missing_files(location, list_table_files(location, head))
    ):
        raise LakeStateError(
            f"Version {head.version()} of the table `{table.name}` names {missing[0].location}, "
            "which does not exist. Nothing was changed. RESTORE the table to a version that is "
            "whole, then run `safro label --restate`."
        )
    return TableHead(head, TableChange(table) if cause else None, cause)


def create_foreign_change_error(table: Table, cause: str) -> LakeStateError:
    """Return the error for the `foreign_change` of a TableHead."""
    return LakeStateError(
        f"The table `{table.name}` is not as SaFRO published it. {cause}. Nothing was changed. "
        "`safro label --restate` accepts the tables as they now are, and computes `searches`, "
        "`user_days` and `labels` again from `events`. To remove users from every table and keep "
        "them out, then run `safro forget`."
    )


def _find_missing_files(location: str, files: Sequence[DataFile]) -> list[DataFile]:
    existing = {file for file, _ in storage.walk_files(location)}
    return [file for file in files if file.location not in existing]
