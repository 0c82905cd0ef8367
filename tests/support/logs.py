"""Generating small logs, and reading the tables that a lake makes of them."""

import csv
import io
import random
from datetime import UTC, date, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etl.schemas import TABLES
from safro.lake.manifest import Manifest
from safro_pipeline.steps.export import export_table
from tests.support.reference import normalize_text

START = datetime(2026, 2, 20, tzinfo=UTC)
ALWAYS = ("--set", "labels.related=always")
QUERIES = [
    "s",
    "so",
    "sofa",
    "Sofa ",
    "ＳＯＦＡ",
    "sofa  bed",
    "pear",
    "apple",
    "红烧肉",
    "红烧肉做法",
]
# On and around each limit of the rules.
PAUSES_S = [0, 0, 0.4, 0.6, 1, 1.001, 7, 45, 299, 300, 301, 1799, 1800, 1801, 5000, 30_000]


def get_day(number):
    return START.date() + timedelta(days=number)


def get_time(day_number, second=0):
    return START + timedelta(days=day_number, seconds=second)


def generate_log(seed, users=25, days=24, quiet_days=()):
    """Return (user, time, query) rows whose visits often cross midnight."""
    rng, rows = random.Random(seed), []
    for user in range(users):
        rate = rng.choice([0.08, 0.5, 0.9])
        for number in range(days):
            if rng.random() > rate * (0.15 if number in quiet_days else 1):
                continue
            ts = get_time(number, rng.choice([rng.randrange(86_400), 86_399.5, 86_100, 57_599]))
            query = rng.choice(QUERIES)
            for _ in range(rng.randint(1, 6)):
                rows.append((f"{user:03d}", ts, query))
                ts += timedelta(seconds=rng.choice(PAUSES_S))
                query = query if rng.random() < 0.25 else rng.choice(QUERIES)
    rng.shuffle(rows)
    return rows


def to_table(rows):
    """Return (user, time, query) or (user, time, query, search id) rows as an Arrow table."""
    columns = list(zip(*rows, strict=True))
    return pa.table(columns, ["user_id", "ts", "query", "search_id"][: len(columns)])


def add_reused_ids(rows, seed):
    """Return `rows` with search ids that are missing, per visit, per query text, or unique."""
    rng = random.Random(seed)
    return [
        (user, ts, query, rng.choice([None, f"visit {ts.day}", f"text {query}", f"row {index}"]))
        for index, (user, ts, query) in enumerate(rows)
    ]


def write_parquet(path, rows):
    pq.write_table(to_table(rows), path)
    return path


def write_csv(path, rows, header=("user_id", "ts", "query")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_table(lake, table):
    """Return a published table's rows, in export's order."""
    out, version = io.BytesIO(), Manifest.read(str(lake)).tables.get(table)
    export_table(str(lake), TABLES[table], version, "parquet", out)
    return pq.read_table(pa.BufferReader(out.getvalue())).to_pylist()


def assert_labels_have_next_query_and_context(lake):
    """Compare the columns of format 3 with each user's next label, and with the logged events."""
    contexts = {(e["user_id"], e["ts"]): e["context"] for e in read_table(lake, "events")}
    labels, next_queries = read_table(lake, "labels"), {}
    for label in reversed(labels):
        expected = None if label["gap_s"] is None else next_queries[label["user_id"]]
        assert label["next_query"] == expected
        assert label["normalized_query"] == normalize_text(label["query"])
        assert label["context"] == contexts[label["user_id"], label["ts"]]
        next_queries[label["user_id"]] = label["query"]
    assert any(label["next_query"] and label["context"] for label in labels)


def assert_labels_equal(labels, expected):
    actual = {(row["user_id"], row["ts"], row["query"]): row for row in labels}
    assert len(actual) == len(labels)
    assert actual.keys() == expected.keys()
    for key, expected_label in expected.items():
        for name, value in expected_label.items():
            approximate = value if isinstance(value, date) else pytest.approx(value, abs=1e-5)
            assert actual[key][name] == approximate, (key, name)
