"""Expanding paths, directories and globs into input files, and detecting each file's format."""

import re
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from glob import has_magic
from typing import Any
from urllib.parse import unquote

from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow.fs import FileType

from etl.ingest.arrays import INVALID_BYTES
from etl.ingest.text import (
    MAX_LINE_BYTES,
    create_line_length_error,
    decode_head,
    open_decompressed,
    translate_read_errors,
)
from etl.settings import FileSettings
from safro.errors import LogFormatError
from safro.lake import storage

_HEAD_BYTES = 256 << 10
_UNSUPPORTED_MAGICS = {
    b"PK\x03\x04": "a ZIP archive or a spreadsheet; extract it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    b"7z\xbc\xaf": "compressed with 7-Zip; decompress it",
    b"\xff\x06\x00\x00sNaPpY": "compressed with Snappy; decompress it",
    b"Obj\x01": "an Avro file; convert it to Parquet",
    b"ARROW1": "an Arrow IPC file; convert it to Parquet",
}
_COMPRESSION_SUFFIXES = (".lz4", ".lzo", ".snappy", ".deflate", ".br", ".z", ".Z", ".zlib")


@dataclass(frozen=True)
class InputFile:
    """A non-empty file, or a Delta table. `head` is the start of its text."""

    location: str
    format: str  # parquet, delta, jsonl, ubi, csv or tsv
    size_bytes: int
    is_compressed: bool = False
    head: str = ""


class _InputTree(ArrowFSWrapper):
    """fsspec takes an unreadable directory as empty. This raises, if `pattern` could reach it."""

    pattern: str

    def ls(self, path: str, detail: bool = False, **options: Any) -> Any:
        try:
            return super().ls(path, detail, **options)
        except FileNotFoundError:
            raise
        except OSError:
            pairs = zip(path.split("/"), self.pattern.split("/"), strict=False)
            is_selected = all(name == part or fnmatchcase(name, part) for name, part in pairs)
            is_named = f"{self.pattern}/".startswith(f"{path}/")
            if is_named or (is_selected and not _is_hidden(path.rpartition("/")[2])):
                with translate_read_errors(path):
                    raise
            raise


def list_files(pattern: str) -> list[str]:
    """Return `find_files(pattern)`, or raise LogFormatError if nothing matches."""
    if not (locations := find_files(pattern)):
        raise LogFormatError(f"There is no file at {pattern}.")
    return locations


def find_files(pattern: str) -> list[str]:
    """Return the locations of the files and Delta tables at a path, directory or glob.

    Names that start with `.` or `_` are skipped, as they are by Spark.

    Raises:
        LogFormatError: A directory that could hold a match is unreadable.
    """
    location = storage.resolve_location(pattern)
    filesystem, path = storage.open_filesystem(location)
    scheme = location.removesuffix(path)
    tree = _InputTree(filesystem, skip_instance_cache=True)
    tree.root_marker, tree.pattern = "" if scheme else "/", path
    paths = []
    with translate_read_errors(location):
        for match in tree.glob(path) if has_magic(path) and not tree.exists(path) else [path]:
            if match != path and _is_hidden(match.rpartition("/")[2]):
                continue
            if tree.isfile(match) or tree.exists(f"{match}/_delta_log"):
                paths.append(match)
            elif tree.isdir(match):
                paths += _select_visible_files(match, tree.find(match))
    return [scheme + match for match in paths]


def group_delta_files(locations: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the data files that lie in a Delta table, by table, and the other locations.

    A table's directory also holds deleted rows, so its files must be read through its log.

    Raises:
        LogFormatError: A file lies in a Hudi or Iceberg table, whose log SaFRO cannot read.
    """

    @cache
    def is_delta_table(directory: str) -> bool:
        with translate_read_errors(directory):
            return storage.path_exists(f"{directory}/_delta_log")

    @cache
    def refuse_other_tables(directory: str) -> None:
        parent, _, name = directory.rpartition("/")
        with suppress(OSError):  # a store may deny access above the input
            if storage.path_exists(f"{directory}/.hoodie"):
                raise _create_table_error(directory, "Hudi")
            metadata = storage.list_names(f"{parent}/metadata") if name == "data" else []
            if any(".metadata.json" in file for file in metadata):
                raise _create_table_error(parent, "Iceberg")
        if not parent.endswith(":/") and parent:
            refuse_other_tables(parent)

    tables: dict[str, list[str]] = {}
    others = []
    for location in locations:
        table = re.sub(r"(/[^/=]+=[^/]*)*/[^/]+$", "", location)
        if location.endswith(".parquet") and is_delta_table(table):
            tables.setdefault(table, []).append(location)
        else:
            refuse_other_tables(table)
            others.append(location)
    return tables, others


def parse_partition_values(location: str) -> dict[str, str | None]:
    """Return the values of the `name=value` directories directly above a file."""
    match = re.fullmatch(r".+?((?:/[^/=]+=[^/]*)+)/[^/]+", location)
    pairs = re.findall(r"/([^/=]+)=([^/]*)", match[1]) if match else []
    return {
        unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, value in pairs
    }


def inspect_file(location: str, settings: FileSettings, section: str) -> InputFile | None:
    """Return a file's format, detected from its content, or None if the file is empty."""
    filesystem, path = storage.open_filesystem(location)
    with translate_read_errors(location):
        info = filesystem.get_file_info(path)
    if info.type == FileType.Directory:
        return InputFile(location, "delta", 0)
    if settings.format == "delta":
        raise LogFormatError(f"{location} is not in a Delta table: there is no _delta_log.")
    with open_decompressed(location) as (stream, is_compressed):
        content = stream.read(4)
        if content == b"PAR1" or settings.format == "parquet":
            if is_compressed:
                raise LogFormatError(f"{location} is a compressed Parquet file; decompress it.")
            return InputFile(location, "parquet", info.size)
        content += stream.read(_HEAD_BYTES)
        if not re.search(rb"[\r\n{]", content):
            content += stream.read(MAX_LINE_BYTES)
    if len(content) > MAX_LINE_BYTES and not re.search(rb"[\r\n]", content[:MAX_LINE_BYTES]):
        raise create_line_length_error(location)
    head = decode_head(content, settings.encoding)
    _require_text(location, content, head, settings.encoding, section)
    if not head.strip() and len(content) < _HEAD_BYTES:
        return None
    return InputFile(
        location, settings.format or _detect_format(head), info.size, is_compressed, head
    )


def create_encoding_error(location: str, encoding: str, section: str) -> LogFormatError:
    return LogFormatError(
        f"{location} is neither Parquet nor {encoding} text. If it is text in another encoding, "
        f"set {section}.encoding=cp1252 (or utf-16, gbk, ...)."
    )


def _create_table_error(location: str, table_format: str) -> LogFormatError:
    return LogFormatError(
        f"{location} is an Apache {table_format} table, whose files also hold deleted rows. "
        "Export its current rows to Parquet or Delta."
    )


def _require_text(location: str, content: bytes, head: str, encoding: str, section: str) -> None:
    for magic, description in _UNSUPPORTED_MAGICS.items():
        if content.startswith(magic):
            raise LogFormatError(f"{location} is {description}.")
    if content[257:262] == b"ustar":
        raise LogFormatError(f"{location} is a tar archive; extract it.")
    is_binary = "\0" in head[:20] or head.startswith(INVALID_BYTES)
    if location.endswith(_COMPRESSION_SUFFIXES) and (is_binary or INVALID_BYTES in head):
        raise LogFormatError(
            f"{location} has an unsupported compression. "
            "Use gzip, bzip2, xz, Zstandard or the LZ4 frame format."
        )
    if (is_binary and "\0" in head) or head == INVALID_BYTES:
        raise create_encoding_error(location, encoding, section)


def _detect_format(head: str) -> str:
    """A quoted CSV field may hold lines of JSON, in which every quotation mark is doubled."""
    is_json = re.search(r'^[ \t]*\[?\s*\{\s*"[^"]', head[:20_000], flags=re.MULTILINE)
    return "jsonl" if is_json else "csv"


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) and "=" not in name


def _select_visible_files(directory: str, paths: list[str]) -> list[str]:
    tables = {path.partition("/_delta_log/")[0] for path in paths if "/_delta_log/" in path}
    table_prefixes = tuple(f"{table}/" for table in tables)
    return sorted(tables) + [
        path
        for path in paths
        if not path.startswith(table_prefixes)
        and not any(map(_is_hidden, path.removeprefix(directory).split("/")))
    ]
