"""Reading a text file as blocks of whole UTF-8 lines, in bounded memory."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from compression import zstd
from compression._common._streams import DecompressReader
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from etl.ingest.arrays import INVALID_BYTES
from safro.errors import LogFormatError, TransientError
from safro.lake import storage

MAX_LINE_BYTES = 16 << 20
BLOCK_BYTES = 8 << 20
# In valid JSON this occurs only between top-level objects: a word never follows a closing quote.
OBJECT_BOUNDARY = re.compile(rb'\}(?=[ \t]*\{[ \t]*"[\w$@])')


def _open_streams(decompressor_type: Any, file: Any) -> io.BufferedReader:
    """`bz2.open` and `lzma.open` would ignore a damaged stream after the first, and all later."""
    return io.BufferedReader(DecompressReader(file, decompressor_type))


_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\xfd7zXZ\x00": partial(_open_streams, lzma.LZMADecompressor),
    b"\x04\x22\x4d\x18": lambda file: pa.CompressedInputStream(file, "lz4"),
    **{b"BZh%d1AY" % level: partial(_open_streams, bz2.BZ2Decompressor) for level in range(1, 10)},
}
_LINE_END = re.compile(rb"[\r\n]")
_ERROR_HANDLER = "safro.mark_invalid_bytes"
codecs.register_error(_ERROR_HANDLER, lambda error: (INVALID_BYTES, error.end))


@dataclass(frozen=True)
class TextRange:
    """The lines of a file that start at a byte offset from `start` up to, but excluding, `end`."""

    location: str
    encoding: str = "utf-8"
    start: int = 0
    end: int | None = None  # None: the end of the file


def decode_utf8(content: bytes) -> str:
    """Return `content` as text, with `INVALID_BYTES` in place of each invalid sequence."""
    return content.decode(errors=_ERROR_HANDLER)


def decode_head(content: bytes, encoding: str) -> str:
    """Return the start of a file as text, without a byte-order mark or a truncated character."""
    try:
        return (
            codecs.getincrementaldecoder(encoding)(_ERROR_HANDLER).decode(content).lstrip("\ufeff")
        )
    except UnicodeError:  # UTF-16 without a byte-order mark
        return INVALID_BYTES


@contextmanager
def translate_read_errors(location: str) -> Iterator[None]:
    """Raise a damaged or missing file as LogFormatError, and a store's fault as TransientError."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        is_store_fault = re.search("AWS Error (?!ACCESS_DENIED|NO_SUCH)|curl", str(error))
        error_type = TransientError if is_store_fault else LogFormatError
        raise error_type(f"Cannot read {location}: {error}") from None


@contextmanager
def open_decompressed(location: str) -> Iterator[tuple[Any, bool]]:
    """Yield a binary stream of a file's content, and whether the file is compressed."""
    filesystem, path = storage.open_filesystem(location)
    with translate_read_errors(location), filesystem.open_input_file(path) as file:
        magic = file.read(8)
        file.seek(0)
        opener = next((o for prefix, o in _DECOMPRESSORS.items() if magic.startswith(prefix)), None)
        # The standard library's decompressors make small reads, each a request on S3.
        yield (opener(pa.BufferedInputStream(file, 1 << 20)), True) if opener else (file, False)


def read_blocks(
    text_range: TextRange, block_bytes: int = BLOCK_BYTES, splits_objects: bool = False
) -> Iterator[bytes]:
    """Yield the range as valid UTF-8, in blocks of whole lines.

    With `splits_objects`, a block may also end between two JSON objects on one line.

    Raises:
        LogFormatError: A line is longer than `MAX_LINE_BYTES`, or the file is damaged.
    """
    pending = b""
    for chunk in _read_utf8_chunks(text_range, block_bytes):
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
        first_end = match.start() if end and (match := _LINE_END.search(chunk)) else len(chunk)
        if splits_objects and not end:
            ends = [match.end() for match in OBJECT_BOUNDARY.finditer(chunk)]
            first_end, end = (ends[0], ends[-1]) if ends else (first_end, 0)
        if len(pending) + first_end > MAX_LINE_BYTES:
            raise create_line_length_error(text_range.location)
        if end:
            yield _repair_block(pending + chunk[:end])
            pending = b""
        pending += chunk[end:]
    if pending:
        yield _repair_block(pending)


def split_lines(block: bytes) -> pa.Array:
    """Return the lines of a block with their terminators, as an array that shares its memory."""
    codes = np.frombuffer(block, np.uint8)
    is_end = codes == ord("\n")
    if b"\r" in block:
        is_end |= (codes == ord("\r")) & ~np.append(is_end[1:], False)
    is_end[-1] = True
    offsets = np.append(0, np.flatnonzero(is_end) + 1).astype(np.int32)
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(block))


def create_line_length_error(location: str) -> LogFormatError:
    return LogFormatError(
        f"{location} has a line longer than the limit of {MAX_LINE_BYTES >> 20} MiB."
    )


def _read_utf8_chunks(text_range: TextRange, chunk_bytes: int) -> Iterator[bytes]:
    with open_decompressed(text_range.location) as (stream, _):
        chunks = _read_range(stream, text_range, chunk_bytes)
        if text_range.encoding == "utf-8":
            yield from chunks
        else:
            texts = codecs.iterdecode(chunks, text_range.encoding, _ERROR_HANDLER)
            yield from (text.encode(errors="surrogatepass") for text in texts)


def _read_range(stream: Any, text_range: TextRange, chunk_bytes: int) -> Iterator[bytes]:
    """Skip through the first line end at or after `start - 1`; stop after the one at `end - 1`."""
    position, is_skipping = max(text_range.start - 1, 0), text_range.start > 0
    if position:
        stream.seek(position)
    while chunk := stream.read(chunk_bytes):
        last_end = None
        if text_range.end is not None:
            last_end = _LINE_END.search(chunk, max(text_range.end - 1 - position, 0))
        position += len(chunk)
        chunk = chunk[: last_end.end()] if last_end else chunk
        if is_skipping:
            first_end = _LINE_END.search(chunk)
            chunk, is_skipping = (chunk[first_end.end() :], False) if first_end else (b"", True)
        if chunk:
            yield chunk
        if last_end or (is_skipping and text_range.end is not None and position >= text_range.end):
            return


def _repair_block(block: bytes) -> bytes:
    """Mark invalid bytes, and remove the byte-order marks that concatenated files contain."""
    if block.isascii():
        return block
    text = decode_utf8(block)
    if "\ufeff" in text:
        text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    elif INVALID_BYTES not in text:
        return block
    return text.encode() or b"\n"
