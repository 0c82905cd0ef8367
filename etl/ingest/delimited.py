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
from etl.ingest.columns import normalize_column_name
from etl.ingest.dialect import LINE_END, Dialect, create_quoting_error
from etl.ingest.layout import Layout
from etl.ingest.text import BLOCK_BYTES, MAX_LINE_BYTES, TextRange, split_lines
from safro.errors import LogFormatError
from safro.identity import map_distinct_values

NULL_MARKER = "\\N"
_MAX_REGEX_WIDTH = 500  # RE2 limits repetition, so the quoted lines of wider files are tokenized
_POSTGRES_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}

_Row = list[str | None]


class DelimitedReader:
    """Reads the columns at `column_indices` of files with one layout and dialect."""

    def __init__(self, layout: Layout, dialect: Dialect, column_indices: Sequence[int]) -> None:
        self._layout = layout
        self._dialect = dialect
        self._column_indices = column_indices
        self._delimiter = layout.delimiter
        self._width = len(layout.names)
        delimiter, padding, plain = layout.get_patterns()
        self._blank_line = rf'^(?:[\s\x1a{delimiter}]|"")*$'
        self._keys = [normalize_column_name(name) for name in layout.names]
        self._required_keys = {self._keys[i] for i in layout.required_indices.values()}
        punctuation = rf"[^\pL\pN{delimiter}]*"
        name = punctuation.join(["", *max(self._required_keys, key=len, default=""), ""])
        self._possible_header = f"(?i)(?:^|{delimiter}){name}(?:{delimiter}|$)"

        # Arrow supports neither padding before a quote nor escapes inside quotes only.
        quoted = r'"(?:[^"\\]|"")*"' if dialect.has_escaped_quotes else r'"(?:[^"]|"")*"'
        field, repetitions = f"(?:{quoted}|{plain})", min(self._width, _MAX_REGEX_WIDTH) - 1
        self._full_line = rf"^{field}(?:{delimiter}{field}){{{repetitions}}}{LINE_END}"

        inside = r'(?:[^"\\]++|\\.|"")*+' if dialect.has_escaped_quotes else r'(?:[^"]++|"")*+'
        text = rf"[^{delimiter}\r\n]*+"
        if dialect.has_quoting:  # a phrase with more text after it stays as typed
            phrase = rf'"[^"{delimiter}\r\n]*"'
            field = (
                rf'"(?P<quoted>{inside})" *|(?P<unclosed>"{inside}\Z)'
                rf'|(?P<plain>(?:{phrase})?(?!"){text})'
            )
        else:
            field = f"(?P<plain>{text})"
        end = rf"(?:{delimiter}|(?P<end>\r\n?|\n|\Z))"
        self._field = re.compile(f"(?>{padding})(?:{field}){end}".encode(), re.DOTALL)

    def read_batches(
        self, text_range: TextRange, block_bytes: int = BLOCK_BYTES
    ) -> Iterator[tuple[pa.RecordBatch, list[str]]]:
        """Yield the rows and the malformed lines of each block."""
        blocks = self._layout.read_blocks(text_range, block_bytes)
        block, unfinished = next(blocks, None), b""
        while block is not None:
            next_block = next(blocks, None)
            batch, malformed_lines, unfinished = self._parse_block(
                unfinished + block, not next_block
            )
            yield batch, malformed_lines
            block = next_block

    def _parse_block(self, block: bytes, is_last: bool) -> tuple[pa.RecordBatch, list[str], bytes]:
        """Also returns the lines of a record that the next block may complete."""
        lines = split_lines(block)
        offsets = np.frombuffer(lines.buffers()[1], np.int32)
        is_pending = ~self._find_skipped_lines(lines)
        widths = pc.count_substring(lines, self._delimiter).to_numpy() + 1
        is_simple = widths <= self._width
        if self._dialect.has_quoting and (has_quote := find_substring(lines, '"')).any():
            is_simple[has_quote] = match_pattern(lines.filter(has_quote), self._full_line)
            is_simple[has_quote] &= self._width <= _MAX_REGEX_WIDTH
            widths[has_quote] = self._width
        is_possible_header = match_pattern(lines, self._possible_header)

        rows: list[_Row] = []
        malformed_lines, unfinished = [], b""
        for index in np.flatnonzero(is_pending & (~is_simple | is_possible_header)).tolist():
            if not is_pending[index]:
                continue
            start = int(offsets[index])
            row, stop = self._tokenize_record(block, start)
            if stop > len(block) and not is_last and stop - start <= MAX_LINE_BYTES:
                unfinished, is_pending[index:] = block[start:], False
                break
            record_lines = block[start : stop if row else offsets[index + 1]].splitlines()
            if row and is_possible_header[index] and self._is_repeated_header(row):
                pass
            elif row is None or any(row[self._width :]):
                malformed_lines.append(record_lines[0].decode())
                del record_lines[1:]
            else:
                self._require_one_record(record_lines)
                rows.append(row + [None] * (self._width - len(row)))
            is_pending[index : index + len(record_lines)] = False

        columns = self._read_simple_lines(lines.filter(is_pending), widths[is_pending])
        for position, index in enumerate(self._column_indices):
            tokenized = pa.array([row[index] for row in rows], pa.string())
            columns[position] = self._unescape_text(
                pa.concat_arrays([columns[position], tokenized])
            )
        names = [self._layout.names[index] for index in self._column_indices]
        return pa.RecordBatch.from_arrays(columns, names), malformed_lines, unfinished

    def _find_skipped_lines(self, lines: pa.Array) -> np.ndarray:
        """Titles are matched by content, which also drops those of concatenated files."""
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

    def _tokenize_record(self, block: bytes, position: int) -> tuple[_Row | None, int]:
        """Return the fields of the record at `position`, or None if it is invalid, and its end.

        That end exceeds `len(block)` if the block ends inside a quoted field.
        """
        row: _Row = []
        while match := self._field.match(block, position):
            if match["plain"] is not None:
                text = match["plain"].decode()
                row.append(None if text in ("", NULL_MARKER) else text)
            elif match["unclosed"]:
                return None, len(block) + 1
            elif self._dialect.has_escaped_quotes:
                row.append(re.sub(r'\\([\\"])|"(")', r"\1\2", match["quoted"].decode()))
            else:
                row.append(match["quoted"].decode().replace('""', '"'))
            position = match.end()
            if match["end"] is not None:
                return row, position
        return None, position

    def _is_repeated_header(self, row: _Row) -> bool:
        """Raise LogFormatError if `row` is a header with other columns than the first."""
        keys = [normalize_column_name(cell or "") for cell in row]
        if not self._required_keys <= set(keys):
            return False
        if keys != self._keys:
            raise LogFormatError(
                f"{self._layout.location} has a second header with other columns, or another "
                "order of columns, than the first. Split it into one file per header."
            )
        return True

    def _require_one_record(self, lines: list[bytes]) -> None:
        """Two stray quotation marks would turn the rows between them into one quoted field."""
        if len(lines) > 1 and not self._dialect.is_quoting_set:
            row_count = sum(self._layout.is_row(line.decode()) for line in lines)
            if 2 * row_count > len(lines):
                raise create_quoting_error(self._layout)

    def _unescape_text(self, texts: pa.Array) -> pa.Array:
        if self._delimiter != self._layout.separator:
            texts = pc.replace_substring(texts, self._delimiter, self._layout.separator)
        if self._dialect.has_postgres_escapes and (mask := find_substring(texts, "\\")).any():
            unescaped = map_distinct_values(texts.filter(mask), _undo_postgres_escapes)
            texts = pc.replace_with_mask(texts, pa.array(mask), unescaped)
        return texts


def _undo_postgres_escapes(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: _POSTGRES_ESCAPES.get(match[1], match[1]), text)
