"""Feedback and identity, through the commands."""

import json
import shutil
import uuid

import numpy as np
import pytest

from etl.jobs.feedback.day_records import update_feedback_days
from etl.schemas import EVENTS, FEEDBACK
from etl.tables.data_files import DataFileWriter
from safro.lake.manifest import Manifest
from tests.support import shop_feedback
from tests.support.examples_lake import (
    DAY_COUNT,
    assert_equals_full_rebuild,
    create_request,
    get_time,
    label_requests,
    publish_days,
    read_rows,
)
from tests.support.logs import ALWAYS, START, get_day, read_table, write_csv

SUM = ("--set", "feedback.click.aggregation=sum")


@pytest.fixture
def lake(examples_lake, tmp_path):
    return shutil.copytree(examples_lake, tmp_path / "lake")


def write_feedback(lake, rows):
    header = ("search_id", "item_id", "ts", "click", "hide")[: len(rows[0])]
    return write_csv(lake.with_name("feedback.csv"), rows, header)


def read_totals(lake, user_id):
    """Return the user's total of `click` on each day."""
    rows = [row for row in read_rows(lake) if row["user_id"] == user_id]
    return {
        (r["day"] - START.date()).days: np.frombuffer(r["feedback_totals"], "<f4")[0] for r in rows
    }


@pytest.mark.slow
@pytest.mark.ci
def test_late_refunds_need_an_aggregation_and_then_subtract_on_mature_days(cli, lake):
    days = range(DAY_COUNT)
    label_requests(cli, lake, [create_request(n, 20) | {"search_id": f"u{n}"} for n in days])
    orders = [(f"u{n}", "a", get_time(n, 21), 40, 1) for n in days]
    refunds = [(f"u{n}", "a", get_time(n + 3, 21), -15, "") for n in days[:-3]]
    misses = [("u0", "c", get_time(0, 21), 5, ""), ("u0", "b", get_time(9), 5, "")]
    label = ("label", "--lake", lake, "--set", "feedback.hide.direction=decrease", "--feedback")
    assert cli(*label, write_feedback(lake, orders)).code == 0
    publish_days(lake)

    before, path = Manifest.read(str(lake)), write_feedback(lake, refunds + misses)
    result = cli(*label, path)
    assert (result.code, 'feedback.click.aggregation="sum"' in result.stderr) == (2, True)
    assert Manifest.read(str(lake)) == before

    result = cli(*label, path, *SUM)
    assert "1 are outside the window of 7 days; 1 name an item that was not shown" in result.stderr
    assert f"mature through {get_day(8)}" in result.stderr
    assert "hide: 100.0% of 11 values match" in result.stderr
    overrides = {"examples": {"days": 12}, "feedback": {"click": {"aggregation": "sum"}}}
    publish_days(lake, overrides)
    expected = {n: 25 if n <= 8 else np.nan for n in range(11)}
    np.testing.assert_equal(read_totals(lake, "u20"), expected)
    assert_equals_full_rebuild(lake)

    nightly = Manifest.read(str(lake))
    assert cli("label", "--lake", lake, "--restate", *ALWAYS, *SUM).code == 0
    assert Manifest.read(str(lake)).feedback_days == nightly.feedback_days


def test_uuid_in_either_case_reaches_the_partition_of_its_request(spark, tmp_path, monkeypatch):
    search_ids = [str(uuid.UUID(int=0xABCDEF * number)) for number in range(1, 21)]
    orders = [shop_feedback.create_order(1, search_id=id_.upper()) for id_ in search_ids]
    tables = shop_feedback.build_tables(orders, [*map(shop_feedback.create_request, search_ids)])
    files = map(DataFileWriter(str(tmp_path)).write_rows, (FEEDBACK, EVENTS), tables, strict=True)
    monkeypatch.setattr("etl.jobs.feedback.shuffle.count_tasks", lambda *_: 3)
    manifest = update_feedback_days(lambda: spark, Manifest(), *files, shop_feedback.create_rules())
    assert manifest.get_feedback_day(get_day(0)).matched_rows == len(search_ids)


def test_different_values_in_the_log_need_an_aggregation(cli, tmp_path):
    request = create_request(0, 0)
    rows = [request | {"results": [request["results"][0] | {"click": n}]} for n in (10, 30)]
    (log := tmp_path / "log.jsonl").write_text("\n".join(json.dumps(r, default=str) for r in rows))
    result = cli("label", log, "--lake", tmp_path / "lake", "--through", get_day(0), *ALWAYS)
    assert (result.code, "feedback.click.aggregation" in result.stderr) == (2, True)
    assert Manifest.find(str(tmp_path / "lake")) is None


@pytest.mark.slow
@pytest.mark.ci
def test_forget_keeps_other_users_feedback_on_ids_that_restart_daily(cli, lake):
    label_requests(cli, lake, [create_request(n, n + 10) | {"search_id": "17"} for n in (3, 4, 5)])
    path = write_feedback(lake, [("17", "a", get_time(n, n + 11), 1) for n in (3, 4, 5)])
    assert cli("label", "--feedback", path, "--lake", lake).code == 0
    (users := lake.with_name("users.txt")).write_text("u14")
    assert cli("forget", "--users", users, "--lake", lake).code == 0
    expected = [get_day(3), get_day(5)]
    assert [row["day"] for row in read_table(lake, "feedback")] == expected

    requests = [create_request(n, n + 10) | {"search_id": "17"} for n in (4, 5)]
    replaced_days = ("--replace-day", get_day(4), "--replace-day", get_day(5))
    label_requests(cli, lake, requests, "--feedback", path, *replaced_days)
    assert [row["day"] for row in read_table(lake, "feedback")] == expected
    assert Manifest.read(str(lake)).ingest["feedback"].rejected == {"forgotten": 1}


def test_fallback_that_splits_a_user_at_login_is_refused(cli, tmp_path):
    def label_night(day, rows, columns):
        rows = [(*ids, get_time(day), "q") for ids in rows]
        log = write_csv(tmp_path / "log.csv", rows, ("account", "cookie", "ts", "query"))
        mapping = ("--set", f"input.columns.user_id={json.dumps(columns)}")
        return cli("label", log, "--lake", lake, "--through", get_day(day), *mapping, *ALWAYS)

    lake, first_night, second_night = tmp_path / "lake", [("", "c1"), ("a2", "c2")], [("a1", "c1")]
    assert label_night(0, first_night, ["account", "cookie"]).code == 0
    result = label_night(1, second_night, ["account", "cookie"])
    assert (result.code, "input.columns.user_id splits users" in result.stderr) == (2, True)
    assert label_night(1, second_night, ["cookie", "account"]).code == 0
    retained = {row["user_id"]: row["retained"] for row in read_table(lake, "labels")[:2]}
    assert retained == {"c1": True, "a2": False}
