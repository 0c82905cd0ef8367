"""The commands on a lake that a platform team also maintains, with delta-spark and deltalake."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from safro.lake.manifest import Manifest
from tests.support.logs import ALWAYS, read_table
from tests.support.small_lake import find_files_with

pytestmark = [pytest.mark.slow, pytest.mark.ci]

TABLES = ("events", "searches", "user_days", "labels")


def run_command(cli, *arguments):
    result = cli(*arguments, *ALWAYS)
    assert result.code == 0, result.stderr


@pytest.fixture
def run_sql(spark):
    """Run a statement in which `{}` is a table, in a session with Spark's default timestamps."""
    session = spark.newSession()
    session.conf.set("spark.sql.parquet.outputTimestampType", "INT96")
    session.conf.set("spark.databricks.delta.retentionDurationCheck.enabled", "false")
    session.conf.set("spark.sql.sources.parallelPartitionDiscovery.parallelism", "1")
    return lambda statement, table: session.sql(statement.format(f"delta.`{table}`")).collect()


def test_week_of_nights_with_maintenance_equals_a_backfill(cli, run_sql, tmp_path):
    assert cli("simulate", tmp_path / "log", "--users", 60, "--days", 7).code == 0
    lake, backfill, late_rows = tmp_path / "lake", tmp_path / "backfill", []
    statements = {
        1: [
            "ALTER TABLE {} SET TBLPROPERTIES (team = 'search', delta.enableChangeDataFeed = true)"
        ],
        2: ["OPTIMIZE {}", "VACUUM {} RETAIN 0 HOURS"],
        4: ["ALTER TABLE {} ALTER COLUMN query COMMENT 'Ours'", "OPTIMIZE {}"],
    }
    for night, file in enumerate(files := sorted((tmp_path / "log").iterdir())):
        rows = pq.read_table(file)
        late_count = 0 if file == files[-1] else 5  # they give each day a second file
        pq.write_table(
            pa.concat_tables([*late_rows, rows[late_count:]]), tmp_path / "night.parquet"
        )
        late_rows = [rows[:late_count]]
        run_command(cli, "label", tmp_path / "night.parquet", "--lake", lake)
        for statement in statements.get(night, ()):
            run_sql(statement, lake / "events")
        if night in (3, 6):
            for name in TABLES:
                DeltaTable(lake / name).optimize.z_order(["user_id"])
                DeltaTable(lake / name).vacuum(
                    0, False, enforce_retention_duration=False, full=True
                )
        if night == 5:
            run_command(cli, "vacuum", "--lake", lake, "--keep-days", 0)

    run_command(cli, "label", *files, "--lake", backfill)
    for name in TABLES:
        assert read_table(lake, name) == read_table(backfill, name) != []
    for path in (lake, backfill):
        run_command(cli, "train", "--lake", path, "--step", "examples", "--run-id", "first")
    assert read_table(lake, "examples") == read_table(backfill, "examples") != []
    events = DeltaTable(lake / "events")
    assert events.metadata().configuration["team"] == "search"
    assert events.schema().fields[1].metadata == {"comment": "Ours"}


def test_delete_and_update_stop_the_night_until_restate(cli, run_sql, lake, tmp_path):
    run_sql("ALTER TABLE {} SET TBLPROPERTIES (delta.enableChangeDataFeed = true)", lake / "events")
    run_sql("DELETE FROM {} WHERE user_id = 'night owl'", lake / "events")
    run_sql("UPDATE {} SET query = 'redacted' WHERE query = '@sum'", lake / "events")
    result = cli("label", "--lake", lake)
    assert result.code == 2 and "`events`" in result.stderr and "commit 2 (DELETE)" in result.stderr

    run_command(cli, "label", "--lake", lake, "--restate")
    labels = read_table(lake, "labels")
    assert "night owl" not in {row["user_id"] for row in labels}
    assert {"redacted", "@sum"} & {row["query"] for row in labels} == {"redacted"}
    assert sum(Manifest.read(str(lake)).event_days.values()) == len(read_table(lake, "events"))

    assert find_files_with(lake / "events" / "_change_data", "night owl")
    (tmp_path / "ids").write_text("night owl\n=formulas")
    run_command(cli, "forget", "--lake", lake, "--users", tmp_path / "ids")
    assert not find_files_with(lake, "night owl") and not find_files_with(lake, "=formulas")
