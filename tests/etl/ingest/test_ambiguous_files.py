"""A file that has two readings is refused, and the setting that the error names selects one."""

import csv
import io
import random

import pytest

from safro.errors import LogFormatError

TIME = "2026-03-01T10:00:00Z"
FILE_COUNT = 30
ORDERS = [
    ["user_id", "ts", "query", "search_id", "context_a"],
    ["user_id", "query", "ts", "search_id", "context_a"],
    ["query", "ts", "user_id", "search_id", "context_a"],
]
STRAY_QUOTES = ['"red shoes', 'tv 55"', '"new york"', 'a "b" c', '"a" b', '"', '"a""b"']
QUOTED_TEXTS = ["a{0}b", "two\nlines", "a\n\nb{0}c\r\n", "see\nu9{0}" + TIME + "{0}pasted"]


def create_rows(rng, names, queries):
    """Return a header and rows, of which some lack their last fields."""
    rows, rate = [names], rng.choice([0.05, 0.3])
    for index in range(rng.randint(2, 30)):
        query = rng.choice(queries) if rng.random() < rate else "ink"
        values = {"user_id": f"u{index}", "ts": TIME, "query": query, "search_id": "s"}
        rows.append([values.get(name, "ios") for name in names][: rng.choice([3, 4, 5, 5])])
    return rows


def read_with_csv(content, separator, has_quoting):
    """Return (user, query, search id) of each row, or None if Python's csv refuses the file."""
    quoting = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    file = io.StringIO(content, newline="")
    try:
        rows = list(csv.DictReader(file, delimiter=separator, quoting=quoting, strict=True))
    except csv.Error:
        return None
    return sorted((row["user_id"], row["query"], row["search_id"]) for row in rows)


def read_or_refuse(parse_content, content, **settings):
    try:
        log = parse_content(content, **settings)
    except LogFormatError as error:
        assert "input.quoting=true" in str(error)
        return None
    assert not log.statistics.rejected
    return sorted(log.list_values("user_id", "query", "search_id"))


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("is_quoted", [True, False])
def test_rows_equal_those_of_python_csv_or_file_is_refused(
    parse_content, monkeypatch, separator, is_quoted
):
    rng, read_count = random.Random(0), 0
    queries = STRAY_QUOTES + [text.format(separator) for text in QUOTED_TEXTS] * is_quoted
    for _ in range(FILE_COUNT):
        rows, output = create_rows(rng, rng.choice(ORDERS), queries), io.StringIO()
        if is_quoted:
            csv.writer(output, delimiter=separator).writerows(rows)
        content = output.getvalue() or "\n".join(map(separator.join, rows))
        monkeypatch.setattr("etl.ingest.sources.BLOCK_BYTES", rng.choice([300, 1 << 20]))
        expected = read_with_csv(content, separator, is_quoted)
        actual = read_or_refuse(parse_content, content, split_bytes=rng.choice([400, 1 << 20]))
        read_count += actual is not None
        if actual is None:
            assert read_or_refuse(parse_content, content, quoting=is_quoted) == expected
        elif actual != expected:
            # Unquoted text that is also valid CSV, line by line, is read as CSV.
            assert not is_quoted and len(actual) == len(expected)
            assert actual == read_with_csv(content, separator, has_quoting=True)
    assert read_count > FILE_COUNT / 2


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("other_query", ["ink", '"a""b"', '"a{0}b{0}c"'])
def test_two_stray_quotes_never_merge_the_rows_between_them(parse_content, separator, other_query):
    queries = ["ink"] * 3000
    queries[50], queries[100], queries[2100] = other_query, '"red shoes', 'tv 55"'
    lines = ["user_id{0}ts{0}query{0}rank", *(f"u{{0}}{TIME}{{0}}{query}" for query in queries)]
    content = "\n".join(lines).format(separator)
    with pytest.raises(LogFormatError, match=r"input\.quoting"):
        parse_content(content)
    assert parse_content(content, quoting=False).statistics.row_count == 3000


def test_quoted_line_break_before_a_valid_row_needs_the_quoting_setting(parse_content):
    content = f'user_id,ts,query\nu1,{TIME},"see\nu9,{TIME},pasted"\nu2,{TIME},ink\n'
    with pytest.raises(LogFormatError, match=r"input\.quoting"):
        parse_content(content)
    assert sorted(parse_content(content, quoting=True).list_values("user_id")) == ["u1", "u2"]
    assert len(parse_content(content, quoting=False).rows) == 3


def test_quoted_line_break_in_ordinary_text_needs_no_setting(parse_content):
    content = f'user_id,ts,query,search_id,context_a\nu,{TIME},"two\nlines",123456,ios\n'
    assert parse_content(content).list_values("query") == ["two\nlines"]


@pytest.mark.parametrize(
    ("fields", "escaped"),
    [
        (f"{TIME}\t\\\\nas\\files\ts", "\\nas\files"),
        (f"{TIME}\tc:\\temp\\new\t\\N", "c:\temp\new"),
        ("2026-03-01 10:00:00+00\ta\\tb\ts", "a\tb"),
    ],
)
def test_possible_postgres_escapes_need_the_escapes_setting(parse_content, fields, escaped):
    content = f"user_id\tts\tquery\tsearch_id\nu\t{fields}\n"
    with pytest.raises(LogFormatError, match=r"input\.escapes"):
        parse_content(content)
    assert parse_content(content, escapes=True).list_values("query") == [escaped]
    assert parse_content(content, escapes=False).list_values("query") == [fields.split("\t")[1]]


@pytest.mark.parametrize("column", ["query", "item_id", "context_size", "unused"])
def test_comma_in_a_text_column_is_not_the_decimal_mark(parse_content, column):
    row = {"user_id": "u", "ts": TIME, "query": "q", "item_id": "a", "score_a": "1.250"}
    row[column] = '"1,5"'
    log = parse_content(f"{','.join(row)}\n{','.join(row.values())}\n")
    assert log.list_values("scores") == [{"a": [1.25]}]


def test_decimal_comma_in_one_number_column_applies_to_the_others(parse_content):
    log = parse_content(f"user_id;ts;query;item_id;score_a;a\nu;{TIME};1.5;i;0,5;1.250\n")
    assert log.list_values("scores", "feedback") == [({"a": [0.5]}, {"a": [1250]})]


@pytest.mark.parametrize(
    "header",
    ["user_id,ts,context_d,query", '"User ID","TS","x","Query"', "user_id,ts,query,x,context_d"],
)
def test_second_header_with_other_columns_is_refused(parse_content, header):
    rows = f"u,{TIME},ios,pen\n" * 200
    with pytest.raises(LogFormatError, match="second header"):
        parse_content(f"user_id,ts,query,context_d\n{rows}{header}\n{rows}")


def test_second_header_with_the_same_columns_is_skipped(parse_content):
    log = parse_content(f'user_id,ts,query\nu,{TIME},user_id\n"User ID",TS,Query\nv,{TIME},b\n')
    assert sorted(log.list_values("query")) == ["b", "user_id"]
    assert log.statistics.row_count == 2
