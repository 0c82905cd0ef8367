"""`examples` and `history` of lakes that `safro label` wrote."""

import json
import shutil
from datetime import timedelta

import numpy as np
import pytest

from etl.jobs.forget.removal import find_versions_with_users, remove_users
from etl.schemas import HISTORY
from etl.tables.data_files import DataFileWriter
from etl.tables.lake import Lake
from etl.tables.snapshot import LakeSnapshot
from safro.history import HISTORY_FEATURES
from safro_pipeline.context import StepContext
from safro_pipeline.steps.examples import publish_examples
from tests.support.examples_lake import (
    USER_COUNT,
    WINDOW,
    assert_equals_full_rebuild,
    create_request,
    discard_build_state,
    get_time,
    label_requests,
    list_files,
    publish_days,
    read_rows,
)
from tests.support.logs import START, write_csv
from tests.support.small_lake import commit_changes
from training.data.examples import SPLITS, Examples


def label_feedback(cli, lake, rows):
    path = write_csv(lake.with_name("clicks.csv"), rows, ("search_id", "item_id", "ts", "click"))
    assert cli("label", "--feedback", path, "--lake", lake).code == 0


def read_clicks(lake):
    """Return the (day number, search id) of each example with a click."""
    return {
        ((row["day"] - START.date()).days, row["search_id"])
        for row in read_rows(lake)
        if np.frombuffer(row["feedback_totals"], "<f4")[0] > 0
    }


@pytest.fixture
def lake(examples_lake, tmp_path):
    return shutil.copytree(examples_lake, tmp_path / "lake")


def test_history_of_examples_has_the_serving_lag(examples_lake):
    column = HISTORY_FEATURES.index("searches_28")
    rows = [row for row in read_rows(examples_lake) if row["user_id"] == "u0"]
    searches_28 = [np.frombuffer(row["history"], "<f4")[column] for row in rows]
    np.testing.assert_equal(searches_28, [np.nan, np.nan, *range(1, 10)])
    served = {row["user_id"]: row["searches_28"] for row in read_rows(examples_lake, HISTORY)}
    assert (len(served), served["u0"], served["u1"]) == (USER_COUNT, 12, 8)


def test_current_examples_start_no_spark(lake, monkeypatch):
    monkeypatch.delattr(StepContext, "open_spark")
    before = Lake(lake).read_manifest()
    assert publish_days(lake) == []
    assert Lake(lake).read_manifest() == before


def test_night_writes_only_changed_days_and_equals_a_full_rebuild(cli, lake):
    label_requests(cli, lake, [create_request(12, 1), create_request(13, 0), create_request(13, 2)])
    assert publish_days(lake) == list(range(5, 12))  # `label` rewrote the 7 days before day 12
    days = {(row["day"] - START.date()).days for row in read_rows(lake)}
    assert days == set(range(1, 12))
    assert_equals_full_rebuild(lake)


def test_large_day_is_split_into_shards(lake, monkeypatch):
    def read_without_shard():
        rows = [row | {"shard": None} for row in read_rows(lake)]
        return sorted(rows, key=lambda row: row["ts"])

    expected, file_count = read_without_shard(), len(list_files(lake))
    monkeypatch.setattr("etl.jobs.examples.update._SHARD_BYTES", 2000)
    discard_build_state(lake)
    publish_days(lake)
    assert len(list_files(lake)) > file_count
    assert read_without_shard() == expected


def test_request_that_spans_midnight_is_one_example(cli, lake):
    request = create_request(4, 30)
    times = [get_time(5) - timedelta(hours=1, milliseconds=ms) for ms in (1, 0, -1)]
    rows = [
        request | {"ts": ts, "results": [r]}
        for ts, r in zip(times, request["results"], strict=True)
    ]
    label_requests(cli, lake, rows)
    publish_days(lake)
    assert [row["candidates"] for row in read_rows(lake) if row["user_id"] == "u30"] == [3]


def test_late_feedback_joins_the_preceding_request(cli, lake):
    minute = timedelta(minutes=1)
    label_feedback(
        cli, lake, [("s0", "a", get_time(2) + minute, 1), ("s2", "c", get_time(2, 3), 1)]
    )
    assert publish_days(lake) == list(range(11))  # `click` has feedback now, so NaN becomes 0
    label_feedback(cli, lake, [("s5", "b", get_time(8, 5) - 120 * minute, 1)])
    assert publish_days(lake) == [7]
    assert read_clicks(lake) == {(2, "s0"), (7, "s5")}
    assert_equals_full_rebuild(lake)


def test_untimed_feedback_joins_only_a_unique_search_id(cli, lake):
    requests = [create_request(n, 20) | {"search_id": f"unique {n}"} for n in (3, 6)]
    label_requests(cli, lake, requests)
    label_feedback(cli, lake, [("unique 3", "a", None, 1), ("s0", "a", None, 1)])
    publish_days(lake)
    label_feedback(cli, lake, [("unique 6", "a", None, 1)])
    assert publish_days(lake) == [6]
    assert read_clicks(lake) == {(3, "unique 3"), (6, "unique 6")}


def test_training_is_refused_when_many_scores_are_invalid(cli, lake):
    requests = [create_request(n, user, quality=-2.0) for n in (9, 10) for user in range(12, 22)]
    result = label_requests(cli, lake, requests)
    assert "score_quality has 60 values" in result.stderr
    assert "fusion.transforms" in result.stderr
    before, paths = Lake(lake).read_manifest(), set((lake / "examples").rglob("*.parquet"))
    weights = ("--set", "fusion.production_weights=[0.5, 0.5]")
    result = cli("train", "--lake", lake, "--step", "examples", "--run-id", "r", *weights)
    assert (result.code, "score_quality" in result.stderr) == (2, True)
    assert Lake(lake).read_manifest() == before
    assert set((lake / "examples").rglob("*.parquet")) == paths

    row_count = len(read_rows(lake))
    publish_days(lake, WINDOW | {"fusion": {"transforms": {"quality": "linear"}}})
    assert len(read_rows(lake)) == row_count + 20
    assert Lake(lake).read_manifest().readiness.exclusions == ()


@pytest.mark.parametrize("is_format_1", [False, True])
def test_remove_users_rewrites_only_their_files(spark, lake, format_1, is_format_1):
    lake = format_1 / "lake" if is_format_1 else lake
    rows, manifest = read_rows(lake), Lake(lake).read_manifest()
    user_id, snapshot = rows[0]["user_id"], LakeSnapshot(str(lake), manifest.tables)
    changes = remove_users(spark, snapshot, DataFileWriter(str(lake)), [user_id], ())
    assert {file.partition["split"] for file in changes[0].removed} == {rows[0]["split"]}
    versions = commit_changes(Lake(lake), changes).tables
    manifest.with_changes(tables=versions).write(str(lake))

    remaining = [row for row in rows if row["user_id"] != user_id]
    assert read_rows(lake) == remaining
    assert user_id not in {row["user_id"] for row in read_rows(lake, HISTORY)}
    examples = Examples(str(lake), versions["examples"])
    blocks = [block for split in SPLITS for block in examples.read_blocks(split)]
    assert sum(len(block.feedback_totals) for block in blocks) == len(remaining)
    old, new = manifest.tables["examples"], versions["examples"]
    assert find_versions_with_users(spark, str(lake), [old, new], [user_id]) == {old}


def test_rebuild_of_a_format_1_lake_has_the_same_examples(spark, format_1):
    lake = format_1 / "lake"
    old_version = Lake(lake).read_manifest().tables["examples"]
    expected = {row["search_id"]: row for row in read_rows(lake)}
    with (context := StepContext(Lake(lake))).lock_lake():
        publish_examples(context)
    actual = {row["search_id"]: row for row in read_rows(lake)}
    assert actual.keys() == expected.keys()
    for search_id, row in actual.items():
        for name in ("split", "bucket", "history", "scores", "feedback", "positions", "weights"):
            assert row[name] == expected[search_id][name], name
        for name in ("context", "item_ids"):
            assert json.loads(row[name]) == json.loads(expected[search_id][name])
    assert sum(map(len, Examples(str(lake), old_version).read_blocks("train"))) > 0
