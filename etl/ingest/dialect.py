"""Deciding whether a delimited file's quotation marks and backslashes are syntax or data.

The first lines cannot decide that, so every line that has either character is classified.
A file that has two valid readings is refused.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.ingest.arrays import find_substring, match_pattern
from etl.ingest.layout import Layout
from etl.ingest.text import TextRange, split_lines
from etl.settings import FileSettings
from safro.errors import LogFormatError

LINE_END = r"\r?\n?$"
_INSIDE, _ESCAPED_INSIDE = r'(?:[^"]|"")*', r'(?:[^"\\]|\\.)*'  # of a quoted field
_BACKSLASH_PATTERNS = {
    "backslash_escape": r"\\[\\bfnrtv]",
    "invalid_escape": r"^(?:[^\\]|\\[\\bfnrtvN.])*\\(?:[^\\bfnrtvN.]|$)",
    "doubled_backslash": r"\\\\",
    "null_marker": r"(?:^|\t)\\N(?:\s|$)",
    "postgres_time": r":\d\d(?:\.\d+)?[+-]\d\d(?:\s|$)",
}


@dataclass(frozen=True)
class Dialect:
    has_quoting: bool = False
    has_multiline_fields: bool = False
    has_escaped_quotes: bool = False  # \" in place of "", as Spark and MySQL write
    has_postgres_escapes: bool = False  # \t, \n and \\, as in COPY's text format
    is_quoting_set: bool = False  # by the settings, rather than detected


def count_line_forms(text_range: TextRange, layout: Layout) -> Counter[str]:
    """Return the number of lines of each form that `decide_dialect` considers."""
    counts = Counter[str]()
    for block in layout.read_blocks(text_range):
        masks: dict[str, np.ndarray] = {}
        if b'"' in block:
            masks |= _classify_quotes(_select_lines(block, '"'), layout)
        if layout.separator == "\t" and b"\\" in block:
            lines = _select_lines(block, "\\")
            masks |= {name: match_pattern(lines, p) for name, p in _BACKSLASH_PATTERNS.items()}
        counts.update({name: int(mask.sum()) for name, mask in masks.items()})
    return counts


def decide_dialect(counts: Counter[str], layout: Layout, settings: FileSettings) -> Dialect:
    """Return the only dialect that fits the settings and the `counts` of a whole file.

    Raises:
        LogFormatError: Several do.
    """
    has_escapes = settings.escapes
    # Only COPY writes both \N and an offset such as +00.
    if has_escapes is None and counts["null_marker"] and counts["postgres_time"]:
        has_escapes = not counts["invalid_escape"]
    has_quoting = settings.quoting
    if has_quoting is None:
        has_quoting = _decide_quoting(counts, layout, bool(has_escapes))
    if has_quoting:
        return Dialect(
            has_quoting=True,
            has_multiline_fields=counts["opening"] > 0,
            has_escaped_quotes=counts["needs_escape"] > counts["forbids_escape"],
            has_postgres_escapes=bool(settings.escapes),
            is_quoting_set=bool(settings.quoting),
        )
    may_be_postgres = counts["backslash_escape"] and not counts["invalid_escape"]
    signs = counts["doubled_backslash"] + counts["null_marker"] + counts["postgres_time"]
    if has_escapes is None and may_be_postgres and signs:
        raise LogFormatError(
            f"The backslashes in {layout.location} can be read in two ways. Set {layout.section}."
            r"escapes=true if \t, \n and \\ are escapes, as Postgres writes them, or else false."
        )
    return Dialect(has_postgres_escapes=bool(has_escapes))


def create_quoting_error(layout: Layout) -> LogFormatError:
    return LogFormatError(
        f"The quotation marks in {layout.location} can be read in two ways. Set {layout.section}."
        "quoting=true if they are CSV quoting, or false if they are part of the values."
    )


def _select_lines(block: bytes, character: str) -> pa.Array:
    lines = split_lines(block)
    return lines.filter(find_substring(lines, character))


def _decide_quoting(counts: Counter[str], layout: Layout, has_postgres_escapes: bool) -> bool:
    has_breaks = counts["closing"] or (counts["last_opening"] and counts["first_closing"])
    has_quoted_header = '"' in "".join(layout.header_lines[-1:])
    if has_quoted_header or counts["too_wide_unquoted"] or (has_breaks and counts["fragment"]):
        return True  # without quoting, some line would not be a row
    if has_postgres_escapes:
        return False
    # `"new york"` between tabs is a phrase search: no CSV writer needs to quote it.
    is_suggested = counts["needs_quoting"] or (counts["quoted"] and layout.separator != "\t")
    is_unclosed = counts["opening"] and not has_breaks  # alone, it may be a truncated CSV line
    if not counts["needs_quoting"] and (counts["invalid"] or (is_unclosed and counts["bare"])):
        return False  # with quoting, some line would not be a row
    if has_breaks or (is_suggested and (counts["bare"] or counts["invalid"] or is_unclosed)):
        raise create_quoting_error(layout)
    return bool(is_suggested)


def _classify_quotes(lines: pa.Array, layout: Layout) -> dict[str, np.ndarray]:
    """Return a mask per form, for `lines` that all have a quotation mark."""
    delimiter, padding, plain = layout.get_patterns()
    unquoted = rf'[^"{delimiter}]*'

    def match_record(texts: pa.Array, inside: str, other: str, end: str = "") -> np.ndarray:
        field = rf'(?:{padding}"{inside}" *|{other})'
        return match_pattern(texts, rf"(?s)^(?:{field}{delimiter})*{end or field + LINE_END}")

    is_valid = match_record(lines, _INSIDE, unquoted)
    has_backslash, is_escaped = find_substring(lines, '\\"'), np.zeros(len(lines), bool)
    is_escaped[has_backslash] = match_record(lines.filter(has_backslash), _ESCAPED_INSIDE, unquoted)
    is_strict = is_valid | is_escaped
    needs_quoting = is_strict & ~match_record(lines, rf'[^"{delimiter}]+', unquoted)
    widths = pc.count_substring(lines, layout.delimiter).to_numpy() + 1
    masks = {
        "quoted": is_strict,
        "needs_quoting": needs_quoting,
        "too_wide_unquoted": needs_quoting & (widths > len(layout.names)),
        "needs_escape": is_escaped & ~is_valid,
        "forbids_escape": has_backslash & is_valid & ~is_escaped,
    }
    if is_strict.all():
        return masks
    is_kept = ~match_pattern(lines, f"^{_INSIDE}$")  # the others may lie inside a field
    lines, is_strict = lines.filter(is_kept), is_strict[is_kept]
    is_complete = is_strict | match_record(lines, _INSIDE, plain)
    opens = ~is_strict & match_record(lines, _INSIDE, plain, f'{padding}"{_INSIDE}$')
    closes = match_pattern(lines, f'^{_INSIDE}" *(?:{delimiter}|{LINE_END})')
    closes[1:] &= opens[:-1]
    return (
        masks
        | {
            "bare": is_complete & ~is_strict,  # as in `tv 55"`
            "invalid": ~(is_complete | opens | closes),  # as in `"new york" pizza`
            "opening": opens,
            "closing": closes[1:],
            "last_opening": opens[-1:],  # a field may continue in the next block
            "first_closing": closes[:1],
            "fragment": ~np.fromiter(
                map(layout.is_row, lines.filter(opens | closes).tolist()), bool
            ),
        }
    )
