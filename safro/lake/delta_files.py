"""The Parquet files of one version of a Delta table, listed without a JVM."""

import re
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from safro.errors import LakeStateError, TransientError
from safro.lake import storage
from safro.lake.layout import DELTA_LOG

# deltalake reports a failed request with the same class as a missing version.
_REQUEST_FAILURE = re.compile(r"Generic S3 error|Error performing|error sending request")


class DataFile(NamedTuple):
    location: str
    partition: dict[str, Any]
    rows: int
    size: int


def open_delta_table(location: str, version: int | None = None) -> DeltaTable:
    """Return the table at `version`, or at its newest commit."""
    try:
        return DeltaTable(location, version, storage.get_delta_options(location))
    except (DeltaError, FileNotFoundError) as error:
        error_type = TransientError if _REQUEST_FAILURE.search(str(error)) else LakeStateError
        name = location if version is None else f"version {version} of {location}"
        raise error_type(f"Cannot open {name}: {error}") from None


def list_data_files(location: str, version: int) -> list[DataFile]:
    """Return the files of `version`, sorted. The directory also holds other versions' files."""
    table = open_delta_table(location, version)
    partition_columns = table.metadata().partition_columns
    files = [
        DataFile(
            storage.join_path(location, unquote(action["path"])),
            {name: action[f"partition.{name}"] for name in partition_columns},
            action["num_records"],
            action["size_bytes"],
        )
        for action in pa.table(table.get_add_actions(flatten=True)).to_pylist()
    ]
    return sorted(files, key=lambda file: file.location)


def read_commit_times(location: str) -> dict[int, datetime]:
    """Return the time of each commit in the table's log, published or not, by version."""
    log = storage.walk_files(storage.join_path(location, DELTA_LOG))
    commits = (info for _, info in log if re.fullmatch(r"\d{20}\.json", info.base_name))
    return {int(info.base_name[:20]): info.mtime for info in commits}
