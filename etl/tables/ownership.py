"""Telling the files that SaFRO wrote in a table's directory from everyone else's."""

import json
import re
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from safro.lake import layout, storage

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo

_SPARK_FILE_NAME = re.compile(r"part-\d{5}-[0-9a-f-]{36}[.-]c\d{3}\.snappy\.parquet")
_HADOOP_CHECKSUM = re.compile(r"(.*/)\.([^/]+)\.crc")


class TableDirectory(NamedTuple):
    """The files below a table's directory, other than its Delta log."""

    own_files: dict[str, FileInfo]  # by location
    foreign_files: list[str]
    is_foreign_table: bool  # it has a Delta log that SaFRO did not create


class _DeltaLogSummary(NamedTuple):
    locations: set[str]  # of every file that a commit added or removed
    column_lists: list[list[str]]  # the columns of each schema that the table has had
    is_foreign: bool


def get_data_file(location: str) -> str:
    """Return the file that a Hadoop checksum belongs to, or `location` if it is no checksum."""
    return _HADOOP_CHECKSUM.sub(r"\1\2", location)


def scan_table_directory(location: str) -> TableDirectory:
    """Return the directory's files, divided by who wrote them.

    SaFRO's are those that its Delta log names, those with its own file names, and those that a
    killed Spark job left, which have Spark's file names and exactly the table's columns.
    """
    log_prefix = storage.join_path(location, layout.DELTA_LOG, "")
    files = dict(storage.walk_files(location))
    log = _summarize_log(location, [file for file in files if file.startswith(log_prefix)])
    directory = TableDirectory({}, [], log.is_foreign)
    for file, info in files.items():
        if file.startswith(log_prefix) or info.base_name == layout.DENYLIST_KEY_FILE:
            continue
        data_file = get_data_file(file)
        name = data_file.rpartition("/")[2]
        if not log.is_foreign and (
            data_file in log.locations
            or layout.DATA_FILE_NAME.fullmatch(name)
            or (_SPARK_FILE_NAME.fullmatch(name) and _read_columns(data_file) in log.column_lists)
        ):
            directory.own_files[file] = info
        else:
            directory.foreign_files.append(file)
    return directory


def _summarize_log(location: str, log_files: list[str]) -> _DeltaLogSummary:
    import pyarrow as pa
    import pyarrow.parquet as pq

    actions: list[dict[str, Any]] = []
    for file in log_files:
        if re.search(r"/\d{20}\.json$", file):
            actions += map(json.loads, storage.read_bytes(file).splitlines())
        elif re.search(r"/\d{20}\.checkpoint.*\.parquet$", file):
            checkpoint = pq.ParquetFile(pa.BufferReader(storage.read_bytes(file)))
            actions += checkpoint.read(["add.path", "metaData"]).to_pylist()
    paths = (a[key]["path"] for a in actions for key in ("add", "remove") if a.get(key))
    metadata = [action["metaData"] for action in actions if action.get("metaData")]
    column_lists = [
        sorted(field["name"] for field in json.loads(entry["schemaString"])["fields"])
        for entry in metadata
    ]
    is_own = any(
        layout.TABLE_PROPERTIES.items() <= dict(entry["configuration"]).items()
        for entry in metadata
    )
    locations = {storage.join_path(location, unquote(path)) for path in paths}
    return _DeltaLogSummary(locations, column_lists, bool(metadata) and not is_own)


def _read_columns(location: str) -> list[str] | None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    store, path = storage.open_filesystem(location)
    try:
        return sorted(pq.read_schema(path, filesystem=store).names)
    except pa.ArrowInvalid, FileNotFoundError:
        return None
