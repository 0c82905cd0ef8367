"""Telling a table's data files from other files in its directory."""

import re
from typing import TYPE_CHECKING

from etl.schemas import FORGOTTEN, Table
from safro.lake import layout, storage

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo

_HADOOP_CHECKSUM = re.compile(r"(.*/)\.([^/]+)\.crc")
# Of Spark and deltalake. The latter appends `#N` while it writes.
_DELTA_FILE_NAME = r"(part|cdc)-\d{5}-[0-9a-f-]{36}[\w.-]*\.parquet(#\d+)?"


def get_data_file(location: str) -> str:
    """Return the file that a Hadoop checksum belongs to, or `location` if it is no checksum."""
    return _HADOOP_CHECKSUM.sub(r"\1\2", location)


def list_content_files(location: str) -> dict[str, FileInfo]:
    """Return the files below a table's directory, other than its log and its key, by location."""
    log_prefix = storage.join_path(location, layout.DELTA_LOG, "")
    return {
        file: info
        for file, info in storage.walk_files(location)
        if not file.startswith(log_prefix) and info.base_name != layout.DENYLIST_KEY_FILE
    }


def identify_table(location: str) -> bool | None:
    """Return whether SaFRO created the Delta table at `location`, or None if there is none."""
    if not storage.list_names(storage.join_path(location, layout.DELTA_LOG)):
        return None
    from safro.lake.delta_files import open_delta_table, read_commit_times

    if not read_commit_times(location):  # the first commit was interrupted
        return None
    properties = open_delta_table(location).metadata().configuration
    return layout.TABLE_PROPERTIES.items() <= properties.items()


def is_staged_file(file: str) -> bool:
    """Return whether one of SaFRO's tasks wrote `file`."""
    return layout.DATA_FILE_NAME.fullmatch(file.rpartition("/")[2]) is not None


def is_delta_file(location: str, table: Table, file: str) -> bool:
    """Return whether a Delta writer wrote `file` for the table at `location`.

    It has such a writer's name, lies in a partition or its change data, and either has the table's
    key columns or has no footer, because its writer was killed.
    """
    import pyarrow as pa

    from safro.lake.delta_files import read_footer

    file, directories = get_data_file(file), "".join(f"{n}=[^/]+/" for n in table.partitions)
    pattern = f"{re.escape(location)}/(_change_data/)?{directories}{_DELTA_FILE_NAME}"
    if not re.fullmatch(pattern, file):
        return False
    try:
        names = read_footer(file).schema.to_arrow_schema().names
    except pa.ArrowInvalid, FileNotFoundError:
        return True
    return table == FORGOTTEN or {*table.key} <= {*names, *table.partitions}
