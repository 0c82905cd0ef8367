"""Random input never crashes a parser, and no row escapes the accounting."""

import csv
import io
import json
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from etl.ingest.text import TextRange, read_blocks
from safro.errors import LogFormatError
from tests.support.ingest import format_json_lines, parse_inputs, parse_log

RECORD = {"user_id": "u", "ts": 1773392400, "query": "q"}
KEYS = st.sampled_from(
    [
        *("user_id", "user", "id", "ts", "query", "Query", "search_id", "weights", "propensity"),
        *("results", "item_id", "position", "score_click", "score", "click", "context"),
        *("context_a", "explore", "greedy_weights", "objectives", "model", "name", "value", ""),
    ]
)
FRAGMENTS = st.sampled_from(
    [
        *(
            '"',
            '""',
            ",",
            "\t",
            "\\",
            "\\N",
            " ",
            "{",
            "}",
            "[",
            "]",
            ":",
            "-",
            ".",
            "e",
            "\0",
            "é",
        ),
        *("0", "1", "1e99", "9" * 20, "nan", "t", "2026-03-13", " 10:00", "Z", "+25", "1773392400"),
    ]
)
TEXTS = st.lists(FRAGMENTS, max_size=5).map("".join)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(KEYS, values, max_size=4),
    max_leaves=8,
)
HEADER = ["user_id", "ts", "query", "weights", "item_id", "score_click", "context_a", "results"]


def parse_leniently(directory, content, **settings):
    """Return the parsed log. The first row is valid, so that no whole-file check refuses it."""
    (directory / "log").write_bytes(content)
    return parse_log(directory, max_unreadable_share=1, **settings)


@settings(max_examples=40)
@given(st.lists(st.dictionaries(KEYS, JSON_VALUES, max_size=5), min_size=1, max_size=6))
def test_json_row_is_parsed_independently_of_other_rows(tmp_path, overrides):
    def list_hashes(records):
        log = parse_leniently(tmp_path, format_json_lines([RECORD, *records]).encode())
        assert log.statistics.row_count == 1 + len(records)
        return {*log.rows["row_hash"].to_pylist(), *log.rejects["row_hash"].to_pylist()}

    records = [RECORD | override for override in overrides]
    assert list_hashes(records) == list_hashes(records[:1]) | list_hashes(records[1:])


@settings(max_examples=40)
@given(st.sampled_from(",\t"), st.lists(st.lists(TEXTS, max_size=8), max_size=6))
def test_every_written_csv_row_is_counted(tmp_path, separator, tails):
    output = io.StringIO()
    rows = [HEADER, ["u", "1773392400", "a,\t\nb"], *(["u", "1773392400", *tail] for tail in tails)]
    csv.writer(output, delimiter=separator).writerows(rows)
    log = parse_leniently(tmp_path, output.getvalue().encode())
    assert log.statistics.row_count == 1 + len(tails)
    assert set(log.list_values("query")) <= {row[2] for row in rows if len(row) > 2}


@settings(max_examples=40)
@given(st.sampled_from(",\t"), st.lists(st.lists(TEXTS, max_size=4), max_size=6), st.booleans())
def test_every_raw_line_is_counted_or_inside_a_quoted_field(tmp_path, separator, tails, quoting):
    rows = [HEADER[:4], ["u", "1773392400", "q"], *(["u", *tail] for tail in tails)]
    content = "\n".join(map(separator.join, rows))
    log = parse_leniently(tmp_path, content.encode(), quoting=quoting)
    if content.count('"') < 2 or not quoting:
        assert log.statistics.row_count == 1 + len(tails)


@settings(max_examples=40)
@given(
    st.sampled_from([b"", b"user_id,ts,query\nu,1773392400,q\n", json.dumps(RECORD).encode()]),
    st.lists(st.binary(max_size=4) | TEXTS.map(str.encode) | st.just(b"\n"), max_size=12),
    st.sampled_from([None, "ubi"]),
)
def test_arbitrary_bytes_are_parsed_or_refused(tmp_path, prefix, chunks, file_format):
    (tmp_path / "log").write_bytes(prefix + b"".join(chunks))
    with suppress(LogFormatError):
        parse_inputs([tmp_path], max_unreadable_share=1, format=file_format)


@given(st.text("ab\r\n", min_size=1, max_size=40), st.sets(st.integers(1, 39)), st.integers(1, 9))
def test_byte_ranges_partition_the_lines(tmp_path, content, offsets, block_bytes):
    (tmp_path / "log").write_bytes(content.encode())
    starts = [0, *sorted(offset for offset in offsets if offset < len(content))]
    lines = [
        line
        for start, end in zip(starts, [*starts[1:], None], strict=True)
        for block in read_blocks(TextRange(str(tmp_path / "log"), "utf-8", start, end), block_bytes)
        for line in block.decode().split()
    ]
    assert lines == content.split()
