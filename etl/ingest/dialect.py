"""Detecting whether a delimited file's quotation marks and backslashes are syntax or data.

The first lines cannot decide that, so every line that has either character is counted.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from etl.ingest.arrays import find_substring, match_pattern
from etl.ingest.layout import Layout
from etl.ingest.text import BLOCK_BYTES, TextRange, read_blocks, split_lines
from etl.settings import FileSettings

LINE_END = r"\r?\n?$"
_SEPARATOR_SUBSTITUTE = "\x1f"


@dataclass(frozen=True)
class Dialect:
    has_quoting: bool = False
    has_multiline_fields: bool = False
    has_escaped_quotes: bool = False  # \" in place of "", as Spark and MySQL write
    has_postgres_escapes: bool = False  # \t, \n and \\, as in COPY's text format


def get_delimiter(layout: Layout) -> str:
    """Return the single byte that separates fields in the blocks of `read_delimited_blocks`."""
    return layout.separator if len(layout.separator.encode()) == 1 else _SEPARATOR_SUBSTITUTE


def get_delimiter_pattern(layout: Layout) -> str:
    """Return `get_delimiter(layout)` escaped for both `re` and RE2."""
    return rf"\x{ord(get_delimiter(layout)):02x}"


def read_delimited_blocks(
    text_range: TextRange, layout: Layout, block_bytes: int = BLOCK_BYTES
) -> Iterator[bytes]:
    """Yield blocks of lines in which a multi-byte separator is replaced by one byte."""
    delimiter = get_delimiter(layout)
    for block in read_blocks(text_range, block_bytes):
        if delimiter != layout.separator:
            block = block.replace(layout.separator.encode(), delimiter.encode())
        yield block


def count_evidence(text_range: TextRange, layout: Layout) -> Counter[str]:
    """Return the number of lines of each form that `decide_dialect` considers."""
    evidence = Counter[str]()
    is_tab_separated = layout.separator == "\t"
    for block in read_delimited_blocks(text_range, layout):
        if b'"' in block:
            lines = split_lines(block)
            evidence.update(_count_quoting(lines.filter(find_substring(lines, '"')), layout))
        if is_tab_separated and b"\\" in block:
            evidence.update(_count_backslashes(split_lines(block)))
    return evidence


def decide_dialect(evidence: Counter[str], layout: Layout, settings: FileSettings) -> Dialect:
    """Return the dialect that best explains the counts of `count_evidence` for a whole file."""
    quoted, valid = evidence["quoted"], evidence["valid"]
    # A quoted line break leaves an opening and a closing line, at least one of them short.
    short_count = max(evidence["short_opening"], evidence["short_closing"])
    has_breaks = 0 < short_count <= 2 * min(evidence["opening"], evidence["closing"])
    has_escaped_quotes = evidence["needs_escape"] > evidence["forbids_escape"]
    has_postgres_escapes = settings.escapes
    if has_postgres_escapes is None:
        has_postgres_escapes = evidence["postgres"] > 0 and not evidence["invalid_escape"]
    if settings.quoting is not None:
        has_quoting = settings.quoting
    elif has_breaks or layout.has_quoted_header:
        has_quoting = True
    elif has_postgres_escapes and evidence["full_width"] == quoted:
        has_quoting = False
    elif valid == quoted or has_escaped_quotes:
        # `"new york"` between tabs is a phrase search: no CSV writer needs to quote it.
        has_quoting = layout.separator != "\t" or evidence["needs_quoting"] + has_escaped_quotes > 0
    else:
        has_quoting = valid > evidence["full_width"] or evidence["needs_quoting"] > quoted - valid
    if not has_quoting:
        return Dialect(has_postgres_escapes=has_postgres_escapes)
    return Dialect(True, has_breaks, has_escaped_quotes, bool(settings.escapes))


def _count_quoting(lines: pa.Array, layout: Layout) -> dict[str, int]:
    delimiter = get_delimiter_pattern(layout)
    inside, escaped_inside = r'(?:[^"]|"")*', r'(?:[^"\\]|\\.)*'

    def create_field_pattern(content: str) -> str:
        return rf'(?: *"{content}" *|[^"{delimiter}]*)'

    def create_record_pattern(content: str) -> str:
        field = create_field_pattern(content)
        return rf"(?s)^(?:{field}{delimiter})*{field}{LINE_END}"

    is_valid = match_pattern(lines, create_record_pattern(inside))
    widths = pc.count_substring(lines, get_delimiter(layout)).to_numpy() + 1
    is_full_width = widths == len(layout.names)
    needs_quoting = is_valid & (~is_full_width | find_substring(lines, '""'))

    has_backslash = find_substring(lines, '\\"')
    is_valid_escaped = match_pattern(
        lines.filter(has_backslash), create_record_pattern(escaped_inside)
    )

    field, invalid_lines = create_field_pattern(inside), lines.filter(~is_valid)
    opens = match_pattern(invalid_lines, rf'(?s)^(?:{field}{delimiter})* *"{inside}$')
    closes = match_pattern(invalid_lines, rf'(?s)^{inside}"(?:{delimiter}{field})*{LINE_END}')
    is_short = ~is_full_width[~is_valid]
    masks = {
        "valid": is_valid,
        "full_width": is_full_width,
        "needs_quoting": needs_quoting,
        "needs_escape": is_valid_escaped & ~is_valid[has_backslash],
        "forbids_escape": ~is_valid_escaped & is_valid[has_backslash],
        "opening": opens,
        "closing": closes,
        "short_opening": opens & is_short,
        "short_closing": closes & is_short,
    }
    return {"quoted": len(lines)} | {name: int(mask.sum()) for name, mask in masks.items()}


def _count_backslashes(lines: pa.Array) -> dict[str, int]:
    """`c:\\temp` alone proves nothing: Postgres also writes \\N, \\\\ or an offset such as +00."""
    lines = lines.filter(find_substring(lines, "\\"))
    is_valid = match_pattern(lines, r"^(?:[^\\]|\\[\\bfnrtvN.])*$")
    is_postgres = match_pattern(lines, r"(?:^|\t)\\N(?:\s|$)|\\\\|:\d\d(?:\.\d+)?[+-]\d\d(?:\s|$)")
    return {"invalid_escape": int((~is_valid).sum()), "postgres": int(is_postgres.sum())}
