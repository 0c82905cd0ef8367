"""Refusals name their cause, and one bad row never fails a run."""

import bz2
import gzip
import json
import lzma
import re
import uuid
from compression import zstd
from datetime import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etl.ingest.payloads import MAX_CANDIDATES, MAX_QUERY_CHARS
from etl.ingest.text import MAX_LINE_BYTES
from etl.settings import InputSettings
from safro.errors import LogFormatError
from tests.support.ingest import format_json_lines, parse_inputs, parse_log

HEADER = b"user_id,ts,query\n"
ROW = b"u,2026-03-13 09:00,secret\n"
RESULT = {"item_id": "a", "score_click": 0.5}
RECORD = {"user_id": "u", "ts": "2026-03-13T09:00:00Z", "query": "secret", "results": [RESULT]}
LINE = json.dumps(RECORD).encode() + b"\n"

REFUSALS = {
    'user_id = "AnonID", ts = "QueryTime"': (b"AnonID,QueryTime,Query\n1,2,3\n", {}),
    'user_id = "uid"': (b'{"uid": 1, "ts": 2, "query": "secret"}', {}),
    "input.header": (ROW, {}),
    "input.separator": (b"user_id ts query\n", {}),
    "ambiguous.*input.time_format": (HEADER + b"u,03/04/2026 09:00,secret\n", {}),
    "unreadable time.*input.time_format": (HEADER + b"u,secret,yesterday\n", {}),
    "no date": (HEADER + b"u,00:00:05,secret\n", {}),
    "no time of day": (HEADER + b"u,2026-03-13,secret\n", {}),
    "'46082.41' is a spreadsheet's serial date": (HEADER + b"u,46082.41,secret\n", {}),
    r"'\$12.5'.*currency": (LINE.replace(b"0.5", b'"$12.5"'), {}),
    "'12,5 %'.*percent": (LINE.replace(b"0.5", b'"12,5 %"'), {}),
    "1990": (HEADER + b"u,1773392400000,secret\n", {"time_format": "epoch_us"}),
    "future": (HEADER + b"u,2200-03-13 09:00,secret\n", {}),
    "input.encoding=cp1252": (HEADER + "u,2026-03-13 09:00,café\n".encode("cp1252"), {}),
    "input.encoding": (HEADER.decode().encode("utf-16"), {}),
    "Parquet": (b"PAR1 truncated", {}),
    "ZIP": (b"PK\x03\x04\x14\x00", {}),
    "compression": (b"\x00\x01\x00\x00\xf0\x9f", {"name": "log.csv.snappy"}),
    "end-of-stream": (gzip.compress(HEADER + ROW * 100)[:-10], {}),
    "one object per line": (b'[{"user_id": 1,\n"ts": 2}\n]', {}),
    "JSON syntax.*trailing comma": (LINE + LINE[:-2] + b",}\n", {}),
    "JSON syntax": (LINE[:-5], {}),
    "propensity has the value 'high'": (LINE[:-2] + b', "propensity": "high"}', {}),
    "input.decimal": (b'user_id,ts,query,propensity\nu,1773392400,secret,"1,234"\n', {}),
    "input.columns.item_id": (LINE.replace(b"item_id", b"sku"), {}),
    "2 columns that match query": (b"user_id,ts,Query,QUERY\nu,1773392400,secret,b\n", {}),
    'search_id = "': (HEADER + ROW, {"columns": {"search_id": "request"}}),
    'score_a = ".*score_click"': (LINE, {"columns": {"score_a": "score_clik"}}),
    "not a scalar": (LINE.replace(b'"u"', b'{"name": 1}'), {}),
}


@pytest.mark.parametrize("pattern", REFUSALS)
def test_refusal_names_the_cause_and_no_query(parse_content, pattern):
    content, settings = REFUSALS[pattern]
    with pytest.raises(LogFormatError, match=pattern) as refusal:
        parse_content(content, **settings)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("prefix", [b"", HEADER + ROW, LINE])
def test_line_over_the_limit_is_refused(parse_content, prefix):
    with pytest.raises(LogFormatError, match="16 MiB"):
        parse_content(gzip.compress(prefix + b"x" * (MAX_LINE_BYTES + 1), compresslevel=1))


@pytest.mark.parametrize(
    "time_format", ["%Y-%m-%d", "iso", "yyyy-MM-dd]", "yyyy'T", "yyyy-MM HH:mm"]
)
def test_invalid_time_format_is_a_settings_error(time_format):
    with pytest.raises(ValueError, match="time_format"):
        InputSettings(time_format=time_format)


@pytest.mark.parametrize(
    ("time_format", "corrected"),
    [
        ("dd/mm/yyyy HH:mm", "dd/MM/yyyy HH:mm"),
        ("yyyy-MM-dd HH:MM:SS", "yyyy-MM-dd HH:mm:ss"),
        ("yyyy-mm-dd'T'HH:MM", "yyyy-MM-dd'T'HH:mm"),
        ("mm/dd/yyyy HH:mm a", "MM/dd/yyyy hh:mm a"),
        ("dd/MM/yyyy hh:mm:ss.sss", "dd/MM/yyyy HH:mm:ss.SSS"),
        ("YYYY-MM-DD HH:mm", "yyyy-MM-dd HH:mm"),
        ("DD/MM/YY HH:MM", "dd/MM/yy HH:mm"),
        ("yyyymmddHHMMSS", "yyyyMMddHHmmss"),
    ],
)
def test_time_format_with_wrong_letter_case_suggests_the_right_one(time_format, corrected):
    with pytest.raises(ValueError, match=re.escape(f'"{corrected}"')):
        InputSettings(time_format=time_format)
    assert InputSettings(time_format=corrected).time_format == corrected


@pytest.mark.parametrize(
    "compress",
    [
        *(gzip.compress, bz2.compress, lzma.compress, zstd.compress),
        lambda content: pa.compress(content, "lz4", asbytes=True),
    ],
)
def test_damaged_second_compressed_stream_is_refused(parse_content, compress):
    first, second = compress(HEADER + ROW * 1000), compress(ROW * 1000)
    assert len(parse_content(first + second + second).rows) == 3000
    for damaged in (b"xx" + second[2:], second[:9] + b"\xff" * 9 + second[18:], second[:20]):
        with pytest.raises(LogFormatError, match="Cannot read"):
            parse_content(first + damaged + second * (len(damaged) > 20))


@pytest.mark.parametrize("name", ["empty.parquet", "empty.csv"])
def test_empty_file_with_a_mapped_search_id_has_no_rows(tmp_path, name):
    names = ["user_id", "ts", "query", "sid"]
    pq.write_table(pa.table(dict.fromkeys(names, pa.array([], "str"))), tmp_path / "empty.parquet")
    (tmp_path / "empty.csv").write_text(",".join(names) + "\n")
    inputs = parse_inputs([tmp_path / name], columns={"search_id": "sid"})
    assert not any(log.statistics.row_count for log in inputs.values())


@pytest.mark.parametrize("pattern", ["", "data", "data/2026/03", "data/*/*/*.parquet"])
@pytest.mark.parametrize(
    ("marker", "table_format"),
    [(".hoodie/hoodie.properties", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_hudi_and_iceberg_tables_are_refused(tmp_path, marker, table_format, pattern):
    (tmp_path / "data/2026/03").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist([RECORD]), tmp_path / "data/2026/03/a.parquet")
    assert len(parse_log(tmp_path / pattern).rows) == 1
    (tmp_path / marker).parent.mkdir()
    (tmp_path / marker).write_text("{}")
    with pytest.raises(LogFormatError, match=f"is an Apache {table_format} table"):
        parse_log(tmp_path / pattern)


def test_feedback_needs_a_column_for_an_objective(tmp_path):
    (tmp_path / "feedback.csv").write_text("search_id,item_id,tapped\ns,a,1\n")
    with pytest.raises(LogFormatError, match="tapped"):
        parse_inputs(feedback=[tmp_path])


def test_each_rejected_row_has_one_reason(parse_content):
    overrides = {
        "no_user": {"user_id": None, "ts": "soon"},
        "empty_query": {"query": " \u3000"},
        "query_too_long": {"query": "q" * (MAX_QUERY_CHARS + 1)},
        "too_many_candidates": {"results": [{"item_id": n} for n in range(MAX_CANDIDATES + 1)]},
        "future_time": {"ts": "2200-01-01T00:00:00Z"},
        "unreadable_time": {"ts": "soon"},
        "unreadable_number": {"propensity": "high"},
        "bad_encoding": {"query": "\ud800"},
    }
    records = [RECORD | {"query": "红" * MAX_QUERY_CHARS}] + [RECORD] * 399
    records += [RECORD | override for override in overrides.values()]
    log = parse_content(format_json_lines(records) + '{"user_id": "trunc')
    assert log.rejects["reason"].to_pylist() == [*overrides, "malformed"]
    assert (log.statistics.row_count, len(log.rows)) == (409, 400)


INVALID_LINES = {
    "year 9999": (json.dumps(RECORD | {"ts": "9999-12-31T23:59:59-12:00"}), "future_time"),
    "year 1": (json.dumps(RECORD | {"ts": "0001-01-01T00:00:00"}), "unreadable_time"),
    "1970": (json.dumps(RECORD | {"ts": "1970-01-01T00:00:00Z"}), "unreadable_time"),
    "huge time": (json.dumps(RECORD | {"ts": 10**30}), "unreadable_time"),
    "deep": (json.dumps(RECORD)[:-1] + ', "context_a": ' + "[" * 400 + "]" * 400 + "}", None),
    "too deep": (json.dumps(RECORD)[:-1] + ', "a": ' + "[" * 900_000 + "}", "malformed"),
    "list context": (json.dumps(RECORD | {"context_tags": ["a", "b"]}), None),
    "text results": (json.dumps(RECORD | {"results": "timeout"}), None),
    "scalar results": (json.dumps(RECORD | {"results": [1, None, [2]]}), None),
    "object query": (json.dumps(RECORD | {"query": {"match": "a"}}), "malformed"),
    "object score": (
        json.dumps(RECORD | {"results": [RESULT | {"score_click": {}}]}),
        "unreadable_number",
    ),
    "stray score": (json.dumps(RECORD | {"results": [RESULT | {"score_debug": 1}]}), None),
    "NaN": (json.dumps(RECORD | {"propensity": float("nan")}), None),
    "not an object": ("[1, 2]", "malformed"),
    "invalid byte": ('{"user_id": "u", "ts": 1773392400, "query": "\udcff"}', "bad_encoding"),
}


@pytest.mark.parametrize("name", INVALID_LINES)
@pytest.mark.parametrize("index", [0, 150])
def test_invalid_line_does_not_affect_other_rows(parse_content, name, index):
    line, reason = INVALID_LINES[name]
    invalid_line = line.encode(errors="surrogateescape") + b"\n"
    log = parse_content(LINE * index + invalid_line + LINE * (299 - index), timezone="Asia/Tokyo")
    assert log.statistics.row_count == 300
    assert log.statistics.rejected == ({reason: 1} if reason else {})
    assert log.statistics.objectives == ["click"]
    days = {*log.statistics.days, *log.statistics.reject_days} - {None}
    assert [day.isoformat() for day in days] == ["2026-03-13"]


def test_unused_json_keys_are_ignored(parse_content):
    records = [RECORD | {"debug": {f"{n}-{k}": k for k in range(400)}} for n in range(1000)]
    assert len(parse_content(format_json_lines(records)).rows) == 1000


def test_unused_parquet_columns_are_not_read(tmp_path):
    path = tmp_path / "log.parquet"
    table = pa.Table.from_pylist([RECORD | {"results": [RESULT | {"snippet": "x" * 100}]}])
    table = table.append_column("trace", pa.array([uuid.UUID(int=1).bytes], pa.uuid()))
    pq.write_table(table.append_column("clock", pa.array([time(1)])), path)
    metadata, content = pq.read_metadata(path).row_group(0), bytearray(path.read_bytes())
    for chunk in map(metadata.column, range(metadata.num_columns)):
        if chunk.path_in_schema.endswith(("snippet", "trace", "clock")):
            start = chunk.dictionary_page_offset
            content[start : start + chunk.total_compressed_size] = bytes(
                chunk.total_compressed_size
            )
    path.write_bytes(content)
    assert parse_log(path).list_values("query", "item_ids") == [("secret", ["a"])]


def test_extreme_parquet_values_reject_only_their_rows(tmp_path):
    times = pa.array([1773392400000, 2**62, -(2**62), 1773392400000], pa.timestamp("ms", "UTC"))
    queries = pa.array([b"a", b"b", b"c", b"\xff"]).view(pa.string())
    pq.write_table(
        pa.table({"user_id": ["u"] * 4, "ts": times, "query": queries}), tmp_path / "log"
    )
    log = parse_log(tmp_path, max_unreadable_share=1)
    assert log.rejects["reason"].to_pylist() == ["future_time", "unreadable_time", "bad_encoding"]
