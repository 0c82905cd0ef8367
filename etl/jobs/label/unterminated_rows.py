"""Rows from a last line that has no line break, which may be cut short if the file is still open.

Such a file cannot be told from a finished one, so the row is stored and the manifest notes it. When
a later input continues the same bytes, under any name, the stored row is dropped and read anew.
"""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import pyarrow as pa

from etl.ingest.planning import Split
from etl.ingest.sources import DelimitedPart, JsonPart
from etl.ingest.text import open_decompressed
from etl.schemas import REJECTS
from safro.lake.manifest import UnterminatedRow

MAX_ROW_COUNT = 1000  # of the newest files; bounds the manifest
_HEAD_BYTES = 1 << 10
_TAIL_BYTES = 1 << 20  # a longer last line is not noted
_THREAD_COUNT = 8


def track_unterminated_rows(
    splits: Sequence[Split], noted: Sequence[UnterminatedRow]
) -> tuple[list[UnterminatedRow], tuple[UnterminatedRow, ...]]:
    """Return those of `noted` whose file `splits` continue, and the rows to note afterwards."""
    last_splits = {split.part.location: split for split in splits}.values()
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        results = list(pool.map(lambda split: _inspect_file(split, noted), last_splits))
    outdated = [row for rows, _ in results for row in rows]
    remaining = [row for row in noted if row not in outdated]
    new = [row for _, rows in results for row in rows]
    return outdated, tuple(dict.fromkeys([*remaining, *new]))[-MAX_ROW_COUNT:]


def _inspect_file(
    split: Split, noted: Sequence[UnterminatedRow]
) -> tuple[list[UnterminatedRow], list[UnterminatedRow]]:
    """Return those of `noted` that the file of its last `split` continues, and its own."""
    part = split.part
    if not isinstance(part, DelimitedPart | JsonPart):
        return [], []
    with open_decompressed(part.location) as (file, is_compressed):
        # An unfinished compressed stream is an error. UTF-16 cannot be read from an offset.
        if is_compressed or "\n".encode(part.text_range.encoding) != b"\n":
            return [], []
        size, head = part.text_range.end or file.size(), file.read(_HEAD_BYTES)
        outdated = [
            row
            for row in noted
            if row.file_size < size
            and row.head_digest == _digest_bytes(head[: row.file_size])
            and row.tail_digest == _digest_bytes(_read_tail(file, row.file_size))
        ]
        tail = b"" if file.read_at(1, size - 1) in b"\r\n" else _read_tail(file, size)
    if not (line_start := max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1):
        return outdated, []
    last_line = replace(part.text_range, start=size - len(tail) + line_start)
    file_identity: dict[str, Any] = {
        "file_size": size,
        "head_digest": _digest_bytes(head[:size]),
        "tail_digest": _digest_bytes(tail),
    }
    keys = _iter_row_keys(replace(split, part=replace(part, text_range=last_line)))
    return outdated, [UnterminatedRow(**file_identity | key) for key in keys]


def _iter_row_keys(split: Split) -> Iterator[dict[str, Any]]:
    for batch in split.read():
        for table, rows in ((batch.table, batch.rows), (REJECTS, batch.rejects)):
            keys = rows.select(["day", "row_hash"])
            for key in keys.append_column("time_us", rows["ts"].cast(pa.int64())).to_pylist():
                yield key | {"table": table.name}


def _read_tail(file: pa.NativeFile, size: int) -> bytes:
    return file.read_at(min(size, _TAIL_BYTES), max(size - _TAIL_BYTES, 0))


def _digest_bytes(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()
