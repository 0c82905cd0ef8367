"""One random log gives equal rows and row hashes in every export dialect."""

import json
import random
from datetime import UTC, datetime, timedelta

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.ingest import format_json_lines, parse_log

QUERIES = [
    "null",
    "NA",
    "a\tb",
    "two\nlines",
    'say "hi"',
    '"phrase"',
    "c:\\new",
    "a,b",
    "红烧肉",
    "}{",
]
POSTGRES_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n"})


def create_random_log(seed):
    rng = random.Random(seed)

    def draw_optional(value):
        return value if rng.random() < 0.8 else None

    start = datetime(2026, 3, 1, tzinfo=UTC)
    return [
        {
            "user_id": draw_optional(rng.randint(1, 10**12)),
            "ts": start + timedelta(seconds=rng.randrange(10**6), milliseconds=rng.choice([0, 7])),
            "query": draw_optional(rng.choice(QUERIES)),
            "search_id": draw_optional(rng.randint(1, 10**6)),
            "context_age": draw_optional(rng.choice([12.0, 0.5, 1e-5])),
            "context_device": draw_optional(rng.choice(["ios", "web"])),
            "weights": draw_optional([rng.random(), -1.0]),
            "item_id": draw_optional(rng.randint(1, 10**8)),
            "position": draw_optional(rng.randint(1, 10)),
            "score_click": draw_optional(rng.random() * 10 ** rng.randint(-9, 9)),
            "click": draw_optional(rng.random() < 0.5),
        }
        for _ in range(60)
    ]


def format_postgres_value(value):
    if isinstance(value, bool):
        return "t" if value else "f"
    if isinstance(value, list):
        return "{" + ",".join(map(str, value)) + "}"
    return str(value).replace("+00:00", "+00")


def write_postgres_text(path, records):
    def format_field(value):
        return "\\N" if value is None else format_postgres_value(value).translate(POSTGRES_ESCAPES)

    rows = [records[0].keys(), *(record.values() for record in records)]
    path.write_text("".join("\t".join(map(format_field, row)) + "\n" for row in rows))


def write_postgres_csv(path, records):
    def format_field(value):
        text = "" if value is None else format_postgres_value(value)
        return '"' + text.replace('"', '""') + '"' if set(text) & set(',"\n') else text

    rows = [records[0].keys(), *(record.values() for record in records)]
    path.write_text("".join(",".join(map(format_field, row)) + "\n" for row in rows))


def write_bigquery_json(path, records):
    """Nulls are omitted, integers are text, and a null array is empty."""

    def convert_value(value):
        if isinstance(value, datetime):
            return str(value).replace("+00:00", " UTC")
        return str(value) if type(value) is int else value

    path.write_text(
        format_json_lines(
            {"weights": []}
            | {name: convert_value(v) for name, v in record.items() if v is not None}
            for record in records
        )
    )


def write_bigquery_parquet(path, records):
    table = pa.Table.from_pylist(
        [record | {"weights": record["weights"] or []} for record in records]
    )
    pq.write_table(table.set_column(0, "user_id", table[0].cast(pa.decimal128(38, 9))), path)


def write_firehose(path, records):
    path.write_text(
        "".join(json.dumps(r | {"ts": round(r["ts"].timestamp() * 1000)}) for r in records)
    )


WRITERS = {
    "pandas csv": lambda path, records: pd.DataFrame(records).to_csv(path),
    "pandas tsv": lambda path, records: pd.DataFrame(records).to_csv(path, sep="\t", index=False),
    "pandas parquet": lambda path, records: pd.DataFrame(records).to_parquet(path),
    "postgres text": write_postgres_text,
    "postgres csv": write_postgres_csv,
    "bigquery json": write_bigquery_json,
    "bigquery parquet": write_bigquery_parquet,
    "firehose": write_firehose,
}


def list_stored_rows(path, **settings):
    log = parse_log(path, **settings)
    rows = log.rows.sort_by([("row_hash", "ascending"), ("ts", "ascending")]).to_pylist()
    return rows, log.statistics.rejected


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dialect", WRITERS)
def test_dialect_gives_the_same_rows(tmp_path, dialect, seed):
    records = create_random_log(seed)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "reference")
    expected_rows, expected_rejected = list_stored_rows(tmp_path / "reference")
    usable = [
        (str(r["user_id"]), r["ts"], r["query"]) for r in records if r["user_id"] and r["query"]
    ]
    assert sorted((r["user_id"], r["ts"], r["query"]) for r in expected_rows) == sorted(usable)

    WRITERS[dialect](tmp_path / "export", records)
    actual = list_stored_rows(tmp_path / "export", split_bytes=3000)
    assert actual == (expected_rows, expected_rejected)


def test_pandas_csv_of_nested_results_equals_json(tmp_path):
    results = [{"item_id": "a", "score_x": 0.5, "x": True}, {"item_id": "b", "score_x": None}]
    records = [{"user_id": "u", "ts": 1773392400, "query": "q", "results": results}]
    pd.DataFrame(records).to_csv(tmp_path / "log.csv")
    (tmp_path / "log.jsonl").write_text(format_json_lines(records))
    assert list_stored_rows(tmp_path / "log.csv") == list_stored_rows(tmp_path / "log.jsonl")
