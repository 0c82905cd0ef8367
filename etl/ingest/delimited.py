"""Parsing CSV and TSV into string columns.

Arrow's CSV reader parses the lines that are known to be complete records. The others are
tokenized one by one, so that a stray quotation mark cannot merge or hide rows.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from etl.ingest.arrays import find_substring, match_pattern, to_mask
from etl.ingest.dialect import (
    LINE_END,
    Dialect,
    get_delimiter,
    get_delimiter_pattern,
    read_delimited_blocks,
)
from etl.ingest.layout import Layout
from etl.ingest.text import BLOCK_BYTES, MAX_LINE_BYTES, TextRange, split_lines
from safro.identity import map_distinct_values

NULL_MARKER = "\\N"
_MAX_RECORD_LINES = 10_000
_MAX_REGEX_WIDTH = 500  # RE2 limits repetition, so the quoted lines of wider files are tokenized
_POSTGRES_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}

_Row = list[str | None]


class DelimitedReader:
    """Reads the columns at `column_indices` of files with one layout and dialect."""

    def __init__(self, layout: Layout, dialect: Dialect, column_indices: Sequence[int]) -> None:
        self._layout = layout
        self._dialect = dialect
        self._column_indices = column_indices
        self._delimiter = get_delimiter(layout)
        self._width = len(layout.names)
        delimiter = get_delimiter_pattern(layout)
        self._blank_line = rf'^(?:[\s\x1a{delimiter}]|"")*$'

        # Arrow supports neither padding before a quote nor escapes inside quotes only.
        quoted = r'"(?:[^"\\]|"")*"' if dialect.has_escaped_quotes else r'"(?:[^"]|"")*"'
        first_character = rf'[^" {delimiter}]' if layout.has_padding else rf'[^"{delimiter}]'
        padding = " *" if layout.has_padding else ""
        field = rf"(?:{quoted}|{padding}(?:{first_character}[^{delimiter}]*)?)"
        repetitions = min(self._width, _MAX_REGEX_WIDTH) - 1
        self._full_line = rf"^{field}(?:{delimiter}{field}){{{repetitions}}}{LINE_END}"

        inside = r'(?:[^"\\]++|\\.|"")*+' if dialect.has_escaped_quotes else r'(?:[^"]++|"")*+'
        self._field = re.compile(
            rf'{padding}(?:"(?P<quoted>{inside})" *(?={delimiter}|\Z)'
            rf'|(?P<unclosed>"{inside}\Z)|(?P<plain>[^{delimiter}]*))',
            re.DOTALL,
        )
        self._inside = re.compile(inside, re.DOTALL)

    def read_batches(
        self, text_range: TextRange, block_bytes: int = BLOCK_BYTES
    ) -> Iterator[tuple[pa.RecordBatch, list[str]]]:
        """Yield the rows and the malformed lines of each block."""
        blocks = read_delimited_blocks(text_range, self._layout, block_bytes)
        block, unfinished = next(blocks, None), b""
        while block is not None:
            next_block = next(blocks, None)
            lines = split_lines(unfinished + block)
            batch, malformed_lines, unfinished = self._parse_lines(lines, next_block is None)
            yield batch, malformed_lines
            block = next_block

    def _parse_lines(
        self, lines: pa.Array, is_last: bool
    ) -> tuple[pa.RecordBatch, list[str], bytes]:
        """Also returns the lines of a record that the next block may complete."""
        is_pending = ~self._find_skipped_lines(lines)
        widths = pc.count_substring(lines, self._delimiter).to_numpy() + 1
        is_simple = widths <= self._width
        if self._dialect.has_quoting and (has_quote := find_substring(lines, '"')).any():
            is_simple[has_quote] = match_pattern(lines.filter(has_quote), self._full_line)
            is_simple[has_quote] &= self._width <= _MAX_REGEX_WIDTH
            widths[has_quote] = self._width

        rows: list[_Row] = []
        malformed_lines, unfinished = [], b""
        indices = np.flatnonzero(is_pending & ~is_simple)
        for index, line in zip(indices.tolist(), lines.take(indices).to_pylist(), strict=True):
            if not is_pending[index]:
                continue
            row, end = self._tokenize_block(line), index + 1
            if row is None and self._dialect.has_multiline_fields:
                row, end = self._join_lines(lines, index)
                if end > len(lines) and not is_last:
                    unfinished = "".join(lines[index:].to_pylist()).encode()
                    is_pending[index:] = False
                    break
            if row is None or any(row[self._width :]):
                malformed_lines.append(line.rstrip("\r\n"))
                end = index + 1
            else:
                rows.append(row + [None] * (self._width - len(row)))
            is_pending[index:end] = False

        columns = self._read_simple_lines(lines.filter(is_pending), widths[is_pending])
        for position, index in enumerate(self._column_indices):
            tokenized = pa.array([row[index] for row in rows], pa.string())
            columns[position] = self._unescape_text(
                pa.concat_arrays([columns[position], tokenized])
            )
        names = [self._layout.names[index] for index in self._column_indices]
        return pa.RecordBatch.from_arrays(columns, names), malformed_lines, unfinished

    def _find_skipped_lines(self, lines: pa.Array) -> np.ndarray:
        """Headers are matched by content, which also drops those of concatenated files."""
        headers = [
            line.replace(self._layout.separator, self._delimiter) + terminator
            for line in (*self._layout.header_lines, "\\.")  # \. ends a Postgres dump
            for terminator in ("", "\n", "\r", "\r\n")
        ]
        is_header = to_mask(pc.is_in(lines, pa.array(headers)))
        return is_header | match_pattern(lines, self._blank_line)

    def _read_simple_lines(self, lines: pa.Array, widths: np.ndarray) -> list[pa.Array]:
        if not len(lines):
            return [pa.array([], pa.string()) for _ in self._column_indices]
        if (widths < self._width).any():  # many logs omit a row's trailing empty fields
            padding = pc.binary_repeat(self._delimiter, pa.array(self._width - widths))
            lines = pc.binary_join_element_wise(pc.utf8_rtrim(lines, "\r\n"), padding, "\n", "")
        content = lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]
        names = [str(index) for index in range(self._width)]
        table = csv.read_csv(
            pa.BufferReader(content),
            csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=self._delimiter, quote_char='"' if self._dialect.has_quoting else False
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[index] for index in self._column_indices],
                null_values=["", NULL_MARKER],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        columns = [column.combine_chunks() for column in table.columns]
        return [pc.utf8_ltrim(c, " ") for c in columns] if self._layout.has_padding else columns

    def _tokenize_block(self, record: str) -> _Row | None:
        """Return the fields of a record, or None if it ends inside a quoted field."""
        record = record.rstrip("\r\n")
        if not self._dialect.has_quoting:
            return [self._convert_plain(text) for text in record.split(self._delimiter)]
        row: _Row = []
        position = 0
        while position <= len(record):
            match = self._field.match(record, position)
            if match is None or match["unclosed"]:
                return None
            if match["quoted"] is None:
                row.append(self._convert_plain(match["plain"]))
            elif self._dialect.has_escaped_quotes:
                row.append(re.sub(r'\\([\\"])|"(")', r"\1\2", match["quoted"]))
            else:
                row.append(match["quoted"].replace('""', '"'))
            position = match.end() + 1
        return row

    def _convert_plain(self, text: str) -> str | None:
        text = text.lstrip(" ") if self._layout.has_padding else text
        return None if text in ("", NULL_MARKER) else text

    def _join_lines(self, lines: pa.Array, start: int) -> tuple[_Row | None, int]:
        """Return the record that starts at line `start`, and the index after its last line.

        That index exceeds `len(lines)` if the lines end inside a quoted field.
        """
        record = lines[start].as_py()
        for index in range(start + 1, start + _MAX_RECORD_LINES):
            if index == len(lines):
                return None, index + 1
            line = lines[index].as_py()
            record += line
            if len(record) > MAX_LINE_BYTES:
                break
            if self._inside.fullmatch(line):
                continue
            closing = self._field.match('"' + line.rstrip("\r\n"))
            if closing is None or closing["quoted"] is None:
                break
            if (row := self._tokenize_block(record)) is not None:
                return row, index + 1
        return None, start + 1

    def _unescape_text(self, texts: pa.Array) -> pa.Array:
        if self._delimiter != self._layout.separator:
            texts = pc.replace_substring(texts, self._delimiter, self._layout.separator)
        if self._dialect.has_postgres_escapes and (mask := find_substring(texts, "\\")).any():
            unescaped = map_distinct_values(texts.filter(mask), _undo_postgres_escapes)
            texts = pc.replace_with_mask(texts, pa.array(mask), unescaped)
        return texts


def _undo_postgres_escapes(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: _POSTGRES_ESCAPES.get(match[1], match[1]), text)
