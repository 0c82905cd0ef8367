"""Files as people save them give the same rows as a clean file."""

import bz2
import csv
import gzip
import io
import lzma
from compression import zstd
from datetime import UTC, datetime, timedelta, timezone

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etl.ingest import text
from tests.support.ingest import format_json_lines, parse_log

HEADER = ("user_id", "ts", "query")
FIRST_TIME = datetime(2026, 3, 13, 9, 5, tzinfo=UTC)
QUERIES = ["null", "NA", "nan", 'say "hi"', "a, b; c", "红烧肉", "=1+1", " padded ", "c:\\", "a||b"]
ROWS = [
    (["007", "7", "NA"][index % 3], FIRST_TIME + timedelta(hours=index), query)
    for index, query in enumerate(QUERIES)
]


def format_csv(rows=ROWS, header=HEADER, format_time=datetime.isoformat, **dialect):
    output = io.StringIO()
    records = ((user, format_time(time), query) for user, time, query in rows)
    csv.writer(output, **dialect).writerows([header, *records])
    return output.getvalue()


def format_json(user_key="user_id", query_key="query", rows=ROWS):
    return format_json_lines(
        {user_key: user, "ts": int(time.timestamp()), query_key: query}
        for user, time, query in rows
    )


TEXT_FILES = {
    "plain": format_csv(),
    "semicolons": format_csv(delimiter=";"),
    "bars": format_csv(delimiter="|"),
    "tabs": format_csv(delimiter="\t", lineterminator="\n"),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "carriage returns": format_csv(lineterminator="\r"),
    "no final line end": format_csv().rstrip(),
    "byte-order mark": "\ufeff" + format_csv(),
    "header case": format_csv(header=(" User ID", "TS ", "Query")),
    "title": "Search log,,\r\n,,\r\n" + format_csv() + ",,\r\n\r\n\x1a",
    "concatenated": format_csv(ROWS[:3]) + "\ufeff" + format_csv(ROWS[3:]),
    "escaped quotes": format_csv(doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
    "zulu": format_csv(format_time=lambda time: f"{time:%Y-%m-%dT%H:%M:%S}.000Z"),
    "offset": format_csv(format_time=lambda time: time.astimezone(timezone(timedelta(hours=8)))),
    "german dates": format_csv(format_time=lambda time: f"{time:%d.%m.%Y %H:%M}"),
    "json with blank lines": format_json("userId").replace("\n", "\r\n\n"),
    "json key case": format_json(rows=ROWS[:4]) + format_json("UserID", "Query", ROWS[4:]),
    "json without line breaks": format_json().replace("\n", ""),
    "json array on one line": "[" + ", ".join(format_json().splitlines()) + "]",
}


@pytest.mark.parametrize("content", TEXT_FILES.values(), ids=TEXT_FILES)
@pytest.mark.parametrize("split_bytes", [1 << 20, 37])
def test_text_file_gives_the_clean_rows(parse_content, content, split_bytes):
    log = parse_content(content, name="[log].txt", split_bytes=split_bytes)
    assert sorted(log.list_values(*HEADER)) == sorted(ROWS)
    assert log.statistics.row_count == len(ROWS)


@pytest.mark.parametrize(
    "compress",
    [
        gzip.compress,
        bz2.compress,
        lzma.compress,
        zstd.compress,
        lambda content: pa.compress(content, "lz4", asbytes=True),
        lambda content: gzip.compress(content[:50]) + gzip.compress(content[50:]),
    ],
)
def test_compression_is_detected_without_a_suffix(parse_content, compress):
    assert parse_content(compress(format_csv().encode())).list_values(*HEADER) == ROWS


def test_directory_may_mix_formats_partitions_and_marker_files(tmp_path):
    table = pa.Table.from_pylist([dict(zip(HEADER, row, strict=True)) for row in ROWS])
    pq.write_table(table, tmp_path / "row groups.parquet", row_group_size=3)
    pq.write_to_dataset(table, tmp_path / "hive", ["user_id"])
    frame = pd.DataFrame(ROWS, columns=HEADER)
    frame.assign(ts=frame.ts.dt.tz_localize(None)).to_parquet(tmp_path / "pandas.parquet")
    (tmp_path / "lower.jsonl").write_text(format_json())
    (tmp_path / "upper.jsonl").write_text(format_json(query_key="Query"))
    pq.write_table(table[:0], tmp_path / "empty.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "empty.csv").touch()
    assert sorted(parse_log(tmp_path, split_bytes=200).list_values(*HEADER)) == sorted(ROWS * 5)


@pytest.mark.parametrize("encoding", ["utf-16", "gbk", "utf-32"])
def test_encoding_setting_decodes_the_file(parse_content, encoding):
    log = parse_content(format_csv().encode(encoding), encoding=encoding, split_bytes=50)
    assert log.list_values(*HEADER) == ROWS


def test_settings_describe_a_file_with_no_header(parse_content):
    log = parse_content(
        "007::970916105432::café\n".encode("cp1252"),
        header=("who", "ts", "query"),
        columns={"user_id": "who"},
        separator="::",
        encoding="cp1252",
        time_format="yyMMddHHmmss",
        timezone="Europe/Paris",
    )
    assert log.list_values(*HEADER) == [("007", datetime(1997, 9, 16, 8, 54, 32, 0, UTC), "café")]


@pytest.mark.parametrize("separator", ["\t", ","])
def test_quotation_marks_that_are_not_quoting_stay_in_the_query(parse_content, separator):
    queries = ['"new york"', '"unclosed', 'pizza "deep dish" near', "plain", 'tv 55"']
    lines = [separator.join(row) for row in [HEADER, *(("u", "1773392400", q) for q in queries)]]
    assert parse_content("\n".join(lines)).list_values("query") == queries


def test_quoted_line_breaks_survive_block_and_split_boundaries(parse_content, monkeypatch):
    monkeypatch.setattr("etl.ingest.sources.BLOCK_BYTES", 64)
    rows = [("u", FIRST_TIME, f'line {n}\n\nu,1773392400,x\r\n"end"') for n in range(20)] + ROWS
    log = parse_content(format_csv(rows), split_bytes=100)
    assert sorted(log.list_values(*HEADER)) == sorted(rows)


def test_truncated_quoted_line_rejects_only_that_row(parse_content):
    lines = format_csv(ROWS * 20, quoting=csv.QUOTE_ALL).splitlines()
    lines[5] = lines[5][:-3]
    log = parse_content("\n".join(lines))
    assert (len(log.rows), log.statistics.rejected) == (199, {"malformed": 1})


def test_short_rows_lack_their_last_values_and_long_rows_are_malformed(parse_content):
    content = "user_id,ts,query,search_id\nu,1773392400,a\nu,1773392400,b,s,,\nu,1773392400,c,d,s\n"
    log = parse_content(content, max_unreadable_share=1)
    assert log.list_values("query", "search_id") == [("a", None), ("b", "s")]
    assert log.rejects["content"].to_pylist() == ["u,1773392400,c,d,s"]


def test_padding_after_separators_is_not_part_of_a_value(parse_content):
    log = parse_content('user_id, ts, query\nu, 1773392400, a b\nu, 1773392400, "c, d"\n')
    assert log.list_values("query") == ["a b", "c, d"]


def test_unquoted_null_marker_is_null_in_every_column(parse_content):
    log = parse_content(
        '"user_id","ts","query","search_id","context_a"\n'
        '"u",1773392400,"\\N",\\N,\\N\n\\N,1773392400,"b","s",1\n"u",1773392400,\\N,"s",1\n'
    )
    assert log.list_values("query", "search_id", "context") == [("\\N", None, None)]
    assert log.statistics.rejected == {"no_user": 1, "empty_query": 1}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (['2026-03-13 09:00:00+00\t"a\\tb\\\\c"\t\\N'], ['"a\tb\\c"']),
        (["1773392400\tc:\\temp\ts"], ["c:\\temp"]),
        (["1773392400\t\\\\server\\share\ts"], ["\\\\server\\share"]),
    ],
)
def test_backslashes_are_escapes_only_in_a_postgres_export(parse_content, lines, expected):
    content = "user_id\tts\tquery\tsearch_id\n" + "".join(f"u\t{line}\n" for line in lines)
    assert parse_content(content).list_values("query") == expected


def test_concatenated_objects_may_exceed_the_line_limit(parse_content, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 2000)
    monkeypatch.setattr("etl.ingest.sources.BLOCK_BYTES", 500)
    monkeypatch.setattr("etl.ingest.sources._SAMPLE_BYTES", 500)
    rows = [("u", FIRST_TIME, f'}}{{"{index}}}{{') for index in range(100)]
    assert parse_content(format_json(rows=rows).replace("\n", "")).list_values(*HEADER) == rows
