"""The transaction on tables that deltalake and delta-spark have also written to."""

import errno
import json
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import DeltaTable
from hypothesis import given, settings
from hypothesis import strategies as st

from etl.schemas import ACTIVITY, ALL_TABLES, LABELS
from etl.table_comments import COLUMN_COMMENTS
from etl.tables.commits import commit_change
from etl.tables.data_files import DataFileWriter
from etl.tables.lake import Lake
from etl.tables.snapshot import LakeUpdate, TableChange
from etl.tables.transaction import begin_transaction
from safro.errors import LakeStateError, TransientError
from safro.lake.delta_files import list_table_files
from safro_pipeline.context import StepContext
from safro_pipeline.steps.vacuum import expire_old_files
from tests.support.small_lake import (
    commit_changes,
    commit_user,
    find_files_with,
    publish_user,
    read_tree,
    read_users,
)

SPARK_FILE = "part-00000-00000000-218e-40b1-840e-2fe41d17b63a.c000.snappy.parquet"


@pytest.fixture
def lake(tmp_path):
    """`activity` has ann and bob, in one file each."""
    publish_user(tmp_path, "ann")
    return publish_user(tmp_path, "bob", append=True)


def open_table(lake):
    return DeltaTable(lake.get_path("activity"))


def compact_and_vacuum(lake):
    open_table(lake).optimize.compact()
    open_table(lake).vacuum(0, dry_run=False, enforce_retention_duration=False)


def expire_versions(lake, version_days=0):
    expire_old_files(StepContext(lake, {"retention": {"version_days": version_days}}))


def accept_changes(lake):
    with begin_transaction(lake, accept_changes=True) as transaction:
        transaction.publish_manifest(transaction.manifest)


def test_optimize_and_vacuum_are_adopted_by_readers_and_writers(lake):
    compact_and_vacuum(lake)
    assert read_users(lake) == ["ann", "bob"]
    publish_user(lake.location, "cat", append=True)
    expire_versions(lake)
    assert read_users(lake) == ["ann", "bob", "cat"]


@pytest.mark.parametrize(
    ("operation", "change_rows", "expected"),
    [
        ("DELETE", lambda table: table.delete("user_id = 'ann'"), ["bob"]),
        ("UPDATE", lambda table: table.update({"user_id": "'x'"}), ["x", "x"]),
        ("RESTORE", lambda table: table.restore(0), ["ann"]),
    ],
)
def test_change_of_rows_is_refused_until_it_is_accepted(lake, operation, change_rows, expected):
    change_rows(open_table(lake))
    before = read_tree(lake.location)
    for run_command in (lambda: commit_user(lake, "cat"), lambda: expire_versions(lake)):
        with pytest.raises(LakeStateError, match=rf"`activity`.*commit 2 \({operation}\)"):
            run_command()
    assert read_tree(lake.location) == before
    with begin_transaction(lake, accept_changes=True):
        pass  # as a `label --restate` that fails before it publishes
    with pytest.raises(LakeStateError):
        commit_user(lake, "cat")
    accept_changes(lake)
    assert read_users(lake) == expected


def test_change_after_an_unpublished_commit_is_not_reverted_with_it(lake):
    commit_user(lake, "unpublished", append=True)
    open_table(lake).delete("user_id = 'ann'")
    with pytest.raises(LakeStateError, match="DELETE"):
        commit_user(lake, "cat")


def test_unpublished_commit_is_not_reverted_to_vacuumed_files(lake):
    commit_user(lake, "unpublished", append=True)
    compact_and_vacuum(lake)
    with pytest.raises(LakeStateError, match="never published"):
        commit_user(lake, "cat")
    accept_changes(lake)
    assert read_users(lake) == ["ann", "bob", "unpublished"]


@pytest.mark.parametrize(
    ("interfere", "error_type"),
    [
        (lambda table: table.optimize.compact(), TransientError),
        (lambda table: table.delete("user_id = 'ann'"), LakeStateError),
    ],
)
def test_commit_refuses_files_that_changed_during_the_command(lake, interfere, error_type):
    with pytest.raises(error_type), begin_transaction(lake) as transaction:
        change = TableChange(ACTIVITY, removed=transaction.snapshot.list_files(ACTIVITY))
        update = LakeUpdate(transaction.manifest, [change])
        transaction.commit_update(update, lambda _: interfere(open_table(lake)))
    assert open_table(lake).version() == 2


def test_commit_fails_if_another_writer_commits_after_the_inspection(lake):
    head, location = open_table(lake), lake.get_path("activity")
    open_table(lake).delete("user_id = 'ann'")
    with pytest.raises(TransientError):
        commit_change(
            location, head, TableChange(ACTIVITY, removed=list_table_files(location, head))
        )


def test_comments_and_properties_survive_a_revert_and_a_commit(lake):
    commit_user(lake, "unpublished", append=True)
    open_table(lake).alter.set_column_metadata("user_id", {"comment": "Ours"})
    open_table(lake).alter.set_table_properties({"team": "search"}, raise_if_not_exists=False)
    publish_user(lake.location, "cat", append=True)
    assert read_users(lake) == ["ann", "bob", "cat"]
    assert open_table(lake).schema().fields[0].metadata == {"comment": "Ours"}
    assert open_table(lake).metadata().configuration["team"] == "search"


@pytest.mark.parametrize(
    ("alter_table", "cause"),
    [
        (lambda alter: alter.set_table_properties({"delta.appendOnly": "true"}), "appendOnly"),
        (lambda alter: alter.add_constraint({"named": "user_id != ''"}), "constraints.named"),
    ],
)
def test_unsupported_property_is_refused_before_any_work(lake, alter_table, cause):
    alter_table(open_table(lake).alter)
    with pytest.raises(LakeStateError, match=cause), begin_transaction(lake):
        pytest.fail("the transaction began")


def test_expiry_spares_a_new_uncommitted_file_and_forget_deletes_it(lake):
    day = Path(lake.get_path("activity", "day=2026-03-01"))
    content = next(day.iterdir()).read_bytes()
    (footerless := day / SPARK_FILE).write_bytes(content[:-8])
    expire_versions(lake, version_days=7)
    assert footerless.exists()
    with begin_transaction(lake) as transaction:
        transaction.finish_forget()
    assert not footerless.exists()


def test_forget_deletes_change_data_and_the_other_writers_statement(lake):
    open_table(lake).alter.set_table_properties({"delta.enableChangeDataFeed": "true"})
    compact_and_vacuum(lake)
    open_table(lake).delete("user_id = 'ann'")
    accept_changes(lake)
    change_data = Path(lake.get_path("activity", "_change_data"))
    assert list(change_data.rglob("*.parquet"))
    with begin_transaction(lake) as transaction:
        transaction.finish_forget()
    assert not list(change_data.rglob("*.parquet")) and not find_files_with(
        change_data.parent, "'ann'"
    )
    assert read_users(publish_user(lake.location, "cat", append=True)) == ["bob", "cat"]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["publish", "crash", "optimize", "vacuum", "expire"]), max_size=7))
def test_no_order_of_maintenance_and_crashes_changes_the_published_rows(tmp_path_factory, actions):
    lake, expected = publish_user(tmp_path_factory.mktemp("lake"), "first"), ["first"]
    is_crashed = False
    for index, action in enumerate(actions):
        if action in ("publish", "crash"):
            commit_user(lake, f"user-{index}", append=True, publish=action == "publish")
            expected += [f"user-{index}"] * (action == "publish")
        elif action == "optimize":
            open_table(lake).optimize.compact()
        elif action == "expire":
            expire_versions(lake)
        elif not is_crashed:  # after a crash, this would make the commit irreversible
            open_table(lake).vacuum(0, dry_run=False, enforce_retention_duration=False)
        is_crashed = action == "crash" or (is_crashed and action in ("optimize", "vacuum"))
        assert read_users(lake) == expected


def test_file_system_without_hard_links_is_refused_before_any_work(tmp_path, monkeypatch):
    def refuse_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse_link)
    with pytest.raises(LakeStateError, match="hard links"):
        publish_user(tmp_path, "ann")
    assert [path.name for path in tmp_path.iterdir()] in ([], [".lock"])


def write_labels(lake, gaps_s):
    start = datetime(2026, 3, 1, 12, 0, 0, 1500, UTC)
    rows = [
        {"user_id": "secret", "query": "secret", "gap_s": gap_s, "ts": start + timedelta(days=n)}
        for n, gap_s in enumerate(gaps_s)
    ]
    rows = pa.Table.from_pylist([r | {"day": r["ts"].date()} for r in rows], LABELS.arrow_schema)
    files = DataFileWriter(lake.location).write_rows(LABELS, rows)
    commit_changes(lake, [TableChange(LABELS, files)])


def test_statistics_cover_times_and_numbers_and_no_text(lake):
    write_labels(lake, [5.0, None, float("inf")])
    log_directory = Path(lake.get_path("labels", "_delta_log"))
    actions = map(json.loads, (log_directory / f"{0:020}.json").read_text().splitlines())
    added = [action["add"] for action in actions if "add" in action]
    first, *others = (json.loads(add["stats"]) for add in sorted(added, key=lambda a: a["path"]))
    assert first["minValues"] == {"ts": "2026-03-01T12:00:00.001Z", "gap_s": 5}
    assert first["maxValues"] == {"ts": "2026-03-01T12:00:00.002Z", "gap_s": 5}
    assert [list(statistics["maxValues"]) for statistics in others] == [["ts"], ["ts"]]
    assert [statistics["nullCount"]["gap_s"] for statistics in others] == [1, 0]
    DeltaTable(lake.get_path("labels")).update({"gap_s": "1.0"}, predicate="gap_s = 5")
    assert not any(b"secret" in content for content in read_tree(log_directory).values())


def test_every_column_has_a_comment():
    for table in ALL_TABLES:
        assert COLUMN_COMMENTS[table.name].keys() == table.columns.keys(), table.name


def test_table_of_an_earlier_release_gains_comments_and_statistics_columns(format_1):
    lake = Lake(format_1 / "lake")
    write_labels(lake, [5.0])
    table = DeltaTable(lake.get_path("labels"))
    comments = {column.name: column.metadata["comment"] for column in table.schema().fields}
    assert comments == COLUMN_COMMENTS["labels"]
    assert "gap_s" in table.metadata().configuration["delta.dataSkippingStatsColumns"]


@pytest.mark.slow
@pytest.mark.ci
def test_spark_skips_files_by_their_statistics(spark, lake):
    write_labels(lake, [5.0, 50.0, 500.0])
    labels = spark.read.format("delta").load(lake.get_path("labels"))
    for condition in ("gap_s > 100", "ts = TIMESTAMP '2026-03-02 12:00:00.0015'"):
        selected = labels.where(condition)
        assert (len(selected.inputFiles()), selected.count()) == (1, 1)
    assert labels.schema["gap_s"].metadata["comment"] == COLUMN_COMMENTS["labels"]["gap_s"]


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
    ("feature", "enable"),
    [
        ("deletionVectors", "'delta.enableDeletionVectors' = 'true'"),
        ("rowTracking", "'delta.enableRowTracking' = 'true'"),
        ("columnMapping", "'delta.columnMapping.mode' = 'name'"),
    ],
)
def test_unsupported_feature_is_refused_until_it_is_dropped(spark, lake, feature, enable):
    name = f"delta.`{lake.get_path('activity')}`"
    spark.sql(f"OPTIMIZE {name}")
    spark.sql(f"ALTER TABLE {name} SET TBLPROPERTIES ({enable})")
    spark.sql(f"DELETE FROM {name} WHERE user_id = 'ann'")
    with pytest.raises(LakeStateError, match=f"`activity` has .*{feature}"):
        accept_changes(lake)
    spark.sql(f"ALTER TABLE {name} DROP FEATURE {feature}")
    accept_changes(lake)
    assert read_users(publish_user(lake.location, "cat", append=True)) == ["bob", "cat"]
    assert spark.table(name).count() == 2
