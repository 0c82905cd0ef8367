"""Detecting the separator, header and decimal mark of a delimited file from its first lines."""

import csv
import json
import re
from dataclasses import dataclass
from statistics import median_low

from etl.ingest.arrays import INVALID_BYTES
from etl.ingest.columns import normalize_column_name
from etl.ingest.fields import ColumnMapping, create_missing_columns_error
from etl.ingest.files import InputFile, create_encoding_error, parse_partition_values
from etl.ingest.numbers import DECIMAL_COMMA
from etl.ingest.text import MAX_LINE_BYTES
from etl.settings import FileSettings
from safro.errors import LogFormatError

_SEPARATORS = ("\t", ",", ";", "|")
_MAX_TITLE_LINES = 50
_MAX_SAMPLE_LINES = 2000
csv.field_size_limit(2 * MAX_LINE_BYTES)


@dataclass(frozen=True)
class Layout:
    separator: str
    names: tuple[str, ...]
    header_lines: tuple[str, ...]  # the header and the title above it, as written
    has_quoted_header: bool
    has_padding: bool  # "a, b, c"
    decimal_mark: str | None


def detect_layout(
    file: InputFile, settings: FileSettings, required: ColumnMapping, section: str
) -> Layout:
    """Return the layout whose header has the `required` columns.

    Raises:
        LogFormatError: No line is such a header, and `settings.header` does not fit the rows.
    """
    lines = [line for line in re.split("\r\n|\r|\n", file.head) if line.strip()]
    lines = lines[:_MAX_SAMPLE_LINES] or [""]
    separators = (settings.separator,) if settings.separator else _SEPARATORS
    partition_names = list(parse_partition_values(file.location))
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in separators:
            names = _split_cells(line, separator)
            is_header = not _find_missing(required, [*names, *partition_names])
            if is_header and len(names) == len(settings.header or names):
                return _create_layout(lines, index + 1, separator, names, settings)

    widths = {separator: _compute_median_width(lines, separator) for separator in separators}
    separator = max(widths, key=lambda separator: widths[separator])
    if settings.header:
        for candidate, width in widths.items():
            if width == len(settings.header):
                return _create_layout(lines, 0, candidate, settings.header, settings)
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
    if any(re.match(r"\d{4}|\d+\D\d+\D\d", cell) for cell in first_row):
        raise LogFormatError(
            f"{file.location} seems to have no header. Name its {widths[separator]} columns in "
            f"order, as in --set '{section}.header={json.dumps(list(required))}'."
        )
    missing = _find_missing(required, [*first_row, *partition_names])
    raise create_missing_columns_error(file.location, required, missing, first_row, section)


def _find_missing(required: ColumnMapping, names: list[str]) -> list[str]:
    """A dotted path may lead into a column of JSON text."""
    available = set(map(normalize_column_name, names))
    return [
        name
        for name, paths in required.items()
        if not any(
            normalize_column_name(prefix) in available
            for path in paths
            for prefix in (path, path.partition(".")[0])
        )
    ]


def _create_layout(
    lines: list[str],
    header_line_count: int,
    separator: str,
    names: tuple[str, ...],
    settings: FileSettings,
) -> Layout:
    header = lines[header_line_count - 1] if header_line_count else ""
    return Layout(
        separator,
        settings.header or names,
        tuple(lines[:header_line_count]),
        has_quoted_header='"' in header,
        has_padding=0 < header.count(separator + " ") == header.count(separator),
        decimal_mark=settings.decimal or _detect_decimal_mark(lines[header_line_count:], separator),
    )


def _split_cells(line: str, separator: str) -> tuple[str, ...]:
    rows = csv.reader([line.replace(separator, "\x1f")], delimiter="\x1f", skipinitialspace=True)
    return tuple(cell.replace("\x1f", separator).strip() for cell in next(rows)) or ("",)


def _compute_median_width(lines: list[str], separator: str) -> int:
    return median_low(len(_split_cells(line, separator)) for line in lines[-_MAX_TITLE_LINES:])


def _detect_decimal_mark(lines: list[str], separator: str) -> str | None:
    """Return the mark only if all the unambiguous numbers agree on it."""
    cells = {cell for line in lines for cell in _split_cells(line, separator)}
    swap_marks = str.maketrans(".,", ",.")
    has_comma = any(DECIMAL_COMMA.fullmatch(cell) for cell in cells if "," in cell)
    has_point = any(DECIMAL_COMMA.fullmatch(c.translate(swap_marks)) for c in cells if "." in c)
    return None if has_comma == has_point else "," if has_comma else "."
