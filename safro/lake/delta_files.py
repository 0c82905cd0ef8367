"""The Parquet files of one version of a Delta table, listed without a JVM."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import count, takewhile
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from safro.errors import LakeStateError, TransientError
from safro.lake import storage
from safro.lake.layout import COMMIT_MARKER, DATA_FILE_NAME, DELTA_LOG

# deltalake reports a failed request with the same class as a missing version.
_REQUEST_FAILURE = re.compile(r"Generic \w+ error|Error performing|error sending request")


class DataFile(NamedTuple):
    location: str
    partition: dict[str, Any]
    rows: int
    size: int


class Commit(NamedTuple):
    """What one entry of a Delta log did."""

    version: int
    operation: str
    is_own: bool  # SaFRO made it
    changes_files: bool
    changes_rows: bool  # False for maintenance, such as OPTIMIZE, VACUUM and ALTER TABLE


def open_delta_table(location: str, version: int | None = None) -> DeltaTable:
    """Return the table at `version`, or at its newest commit."""
    try:
        return DeltaTable(location, version, storage.get_delta_options(location))
    except (DeltaError, FileNotFoundError) as error:
        error_type = TransientError if _REQUEST_FAILURE.search(str(error)) else LakeStateError
        name = location if version is None else f"version {version} of {location}"
        raise error_type(f"Cannot open {name}: {error}") from None


def list_data_files(location: str, version: int) -> list[DataFile]:
    """Return the files that hold the rows of `version`; see `find_equal_version`."""
    return list_table_files(
        location, open_delta_table(location, find_equal_version(location, version))
    )


def list_table_files(location: str, table: DeltaTable) -> list[DataFile]:
    """Return the files of the loaded version of `table`, sorted."""
    partition_columns = table.metadata().partition_columns
    files = [
        DataFile(
            file := storage.join_path(location, unquote(action["path"])),
            {name: action[f"partition.{name}"] for name in partition_columns},
            action.get("num_records") or read_footer(file).num_rows,  # statistics are optional
            action["size_bytes"],
        )
        for action in pa.table(table.get_add_actions(flatten=True)).to_pylist()
    ]
    return sorted(files, key=lambda file: file.location)


def find_equal_version(location: str, version: int) -> int:
    """Return the last compaction of the rows of `version`, or `version` if there was none.

    After another writer's OPTIMIZE and VACUUM, only the compacted files exist.
    """
    commits = takewhile(lambda commit: not commit.changes_rows, iter_commits(location, version))
    return max((commit.version for commit in commits if commit.changes_files), default=version)


def iter_commits(location: str, after_version: int) -> Iterator[Commit]:
    """Yield the consecutive commits that follow `after_version`."""
    with suppress(FileNotFoundError):
        yield from (read_commit(location, version) for version in count(after_version + 1))


def read_commit(location: str, version: int) -> Commit:
    """Return the log entry of `version`, or raise FileNotFoundError."""
    text = storage.read_bytes(storage.join_path(location, DELTA_LOG, f"{version:020}.json"))
    actions = list(map(json.loads, text.splitlines()))
    info: dict[str, Any] = next((a["commitInfo"] for a in actions if "commitInfo" in a), {})
    added, removed = ([a[key] for a in actions if key in a] for key in ("add", "remove"))
    operation, changed = info.get("operation", "unknown"), added + removed
    # An unmarked commit that writes files with SaFRO's names is an earlier release's.
    is_own = COMMIT_MARKER.items() <= info.items() or (
        operation == "WRITE" and any(DATA_FILE_NAME.search(file["path"]) for file in added)
    )
    return Commit(version, operation, is_own, bool(changed), any(f["dataChange"] for f in changed))


def read_footer(location: str) -> pq.FileMetaData:
    """Return the metadata of a Parquet file."""
    filesystem, path = storage.open_filesystem(location)
    return pq.read_metadata(path, filesystem=filesystem)


def read_commit_times(location: str) -> dict[int, datetime]:
    """Return the time of each commit in the table's log, published or not, by version."""
    log = storage.walk_files(storage.join_path(location, DELTA_LOG))
    commits = (info for _, info in log if re.fullmatch(r"\d{20}\.json", info.base_name))
    return {int(info.base_name[:20]): info.mtime for info in commits}
