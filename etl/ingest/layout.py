"""Detecting the separator, header and decimal mark of a delimited file from its first lines."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low

import pyarrow as pa

from etl.ingest.arrays import INVALID_BYTES
from etl.ingest.columns import normalize_column_name
from etl.ingest.fields import ColumnMapping, create_missing_columns_error
from etl.ingest.files import InputFile, create_encoding_error, parse_partition_values
from etl.ingest.numbers import DECIMAL_COMMA
from etl.ingest.parser import RowParser
from etl.ingest.text import BLOCK_BYTES, MAX_LINE_BYTES, TextRange, read_blocks
from etl.settings import FileSettings
from safro.errors import LogFormatError

_SEPARATORS = ("\t", ",", ";", "|")
_MAX_TITLE_LINES = 50
_MAX_SAMPLE_LINES = 2000
_TIME = re.compile(r"\d:\d\d|^ *(?:\d{9}|\d{8}T|\d\.\d+[eE]\+?\d|\d+[-/.]\d\d?[-/.]\d)")
csv.field_size_limit(2 * MAX_LINE_BYTES)


@dataclass(frozen=True)
class Layout:
    location: str
    section: str  # of the settings, for messages
    separator: str
    names: tuple[str, ...]
    required_indices: dict[str, int]  # in `names`, of the required columns that the file has
    header_lines: tuple[str, ...]  # the header and the title above it, as written
    has_padding: bool  # "a, b, c"
    decimal_mark: str | None

    @property
    def delimiter(self) -> str:
        """The single byte that separates fields in the blocks of `read_blocks`."""
        return self.separator if len(self.separator.encode()) == 1 else "\x1f"

    def read_blocks(self, text_range: TextRange, block_bytes: int = BLOCK_BYTES) -> Iterator[bytes]:
        """Yield blocks of lines in which each separator is replaced by `delimiter`."""
        for block in read_blocks(text_range, block_bytes):
            if self.delimiter != self.separator:
                block = block.replace(self.separator.encode(), self.delimiter.encode())
            yield block

    def get_patterns(self) -> tuple[str, str, str]:
        """Return the delimiter, the padding and an unquoted field, for both `re` and RE2."""
        delimiter, space = rf"\x{ord(self.delimiter):02x}", " " * self.has_padding
        padding = space and " *"
        return delimiter, padding, rf'{padding}(?:[^"{space}{delimiter}][^{delimiter}]*)?'

    def is_row(self, line: str) -> bool:
        """Return whether `line`, read without quoting, has the required fields and a time."""
        cells, indices = line.split(self.delimiter), self.required_indices
        return len(cells) > max(indices.values(), default=0) and (
            "ts" not in indices or bool(_TIME.search(cells[indices["ts"]]))
        )


def detect_layout(file: InputFile, settings: FileSettings, parser: RowParser) -> Layout:
    """Return the layout whose header has the columns that `parser` requires.

    Raises:
        LogFormatError: No line is such a header, and `settings.header` does not fit the rows.
    """
    required, section = parser.required_paths, parser.input_type.section
    lines = [line for line in re.split("\r\n|\r|\n", file.head) if line.strip()]
    lines = lines[:_MAX_SAMPLE_LINES] or [""]
    separators = (settings.separator,) if settings.separator else _SEPARATORS
    partition_names = list(parse_partition_values(file.location))
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in separators:
            names = _split_cells(line, separator)
            is_header = _locate_columns(required, [*names, *partition_names]).keys() == set(
                required
            )
            if is_header and len(names) == len(settings.header or names):
                return _create_layout(lines, index + 1, separator, names, settings, parser)

    widths = {separator: _compute_median_width(lines, separator) for separator in separators}
    separator = max(widths, key=lambda separator: widths[separator])
    if settings.header:
        for candidate, width in widths.items():
            if width == len(settings.header):
                return _create_layout(lines, 0, candidate, settings.header, settings, parser)
        raise LogFormatError(
            f"{section}.header names {len(settings.header)} columns, but the rows of "
            f"{file.location} have {widths[separator]}. Check it, and {section}.separator."
        )
    rows = (_split_cells(line, separator) for line in lines)
    first_row = next(cells for cells in rows if len(cells) >= widths[separator])
    if any(INVALID_BYTES in cell for cell in first_row):
        raise create_encoding_error(file.location, settings.encoding, section)
    if widths[separator] == 1:
        raise LogFormatError(
            f"No separator was detected in {file.location}. Set {section}.separator."
        )
    # A row with a time is data, so its cells are not shown.
    if any(re.match(r"\d{4}", cell) or _TIME.search(cell) for cell in first_row):
        raise LogFormatError(
            f"{file.location} seems to have no header. Name its {widths[separator]} columns in "
            f"order, as in --set '{section}.header={json.dumps(list(required))}'."
        )
    found = _locate_columns(required, [*first_row, *partition_names])
    missing = [name for name in required if name not in found]
    raise create_missing_columns_error(file.location, required, missing, first_row, section)


def _locate_columns(required: ColumnMapping, names: Sequence[str]) -> dict[str, int]:
    """Return the index of each column found. A dotted path may lead into a column of JSON text."""
    indices = {normalize_column_name(name): index for index, name in enumerate(names)}
    return {
        name: indices[key]
        for name, paths in required.items()
        for path in reversed(paths)
        for key in map(normalize_column_name, (path.partition(".")[0], path))
        if key in indices
    }


def _create_layout(
    lines: list[str],
    header_line_count: int,
    separator: str,
    names: tuple[str, ...],
    settings: FileSettings,
    parser: RowParser,
) -> Layout:
    header = lines[header_line_count - 1] if header_line_count else ""
    names = settings.header or names
    used_paths = parser.find_used_paths(pa.schema([(name, pa.string()) for name in names]))
    number_cells = {
        cell
        for line in lines[header_line_count:]
        for index, cell in enumerate(_split_cells(line, separator))
        if used_paths.get((index,))
    }
    return Layout(
        parser.source_name,
        parser.input_type.section,
        separator,
        names,
        _locate_columns(parser.required_paths, names),
        tuple(lines[:header_line_count]),
        has_padding=0 < header.count(separator + " ") == header.count(separator),
        decimal_mark=settings.decimal or _detect_decimal_mark(number_cells),
    )


def _split_cells(line: str, separator: str) -> tuple[str, ...]:
    rows = csv.reader([line.replace(separator, "\x1f")], delimiter="\x1f", skipinitialspace=True)
    return tuple(cell.replace("\x1f", separator).strip() for cell in next(rows)) or ("",)


def _compute_median_width(lines: list[str], separator: str) -> int:
    return median_low(len(_split_cells(line, separator)) for line in lines[-_MAX_TITLE_LINES:])


def _detect_decimal_mark(cells: set[str]) -> str | None:
    """Return the mark only if all the unambiguous numbers agree on it."""
    swap_marks = str.maketrans(".,", ",.")
    has_comma = any(DECIMAL_COMMA.fullmatch(cell) for cell in cells if "," in cell)
    has_point = any(DECIMAL_COMMA.fullmatch(c.translate(swap_marks)) for c in cells if "." in c)
    return None if has_comma == has_point else "," if has_comma else "."
