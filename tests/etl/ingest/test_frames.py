"""Delta tables and DataFrames, which Spark reads and the Arrow parser parses."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from etl.ingest.frames import load_delta_input, prepare_frame
from etl.ingest.planning import plan_inputs
from etl.settings import InputSettings
from safro.errors import LogFormatError
from tests.support.ingest import parse_inputs


def parse_frame(frame, parser):
    return pa.concat_tables(batch.rows for batch in parser.parse_table(frame.toArrow()))


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [("", ["a", "b"]), ("/dt=2026-03-01", ["a"]), ("/dt=*/*.parquet", ["a", "b"])],
)
def test_deleted_rows_of_a_delta_table_are_not_read(spark, tmp_path, suffix, expected):
    days = ["2026-03-01", "2026-03-01", "2026-03-02"]
    table = pa.table({"user_id": ["a", "erased", "b"], "query": ["q"] * 3, "dt": days})
    table = table.append_column("ts", pa.repeat(datetime(2026, 3, 1, tzinfo=UTC), 3))
    write_deltalake(tmp_path, table, partition_by=["dt"])
    DeltaTable(tmp_path).delete("user_id = 'erased'")
    plan = plan_inputs([f"{tmp_path}{suffix}"], [], [], InputSettings(), "UTC", [])
    assert not plan.splits
    (delta_input,) = plan.delta_inputs
    rows = parse_frame(*load_delta_input(spark, delta_input))
    assert sorted(rows["user_id"].to_pylist()) == expected


def test_feedback_may_name_an_objective_of_a_delta_log(tmp_path):
    columns = {"user_id": ["u"], "ts": [1], "query": ["q"], "item_id": ["a"], "score_buy": [0.5]}
    write_deltalake(tmp_path / "log", pa.table(columns))
    (tmp_path / "feedback").write_text("search_id,item_id,buy\ns,a,1\n")
    feedback = parse_inputs([tmp_path / "log"], [tmp_path / "feedback"])["feedback"]
    assert feedback.list_values("feedback") == [{"buy": 1}]


def test_dataframe_is_pruned_and_its_time_pattern_inferred(spark):
    frame = spark.sql(
        "SELECT named_struct('id', 101.0) AS who, '13.03.2026 10:05' AS ts, 'q' AS `the.query`, "
        "INTERVAL 1 YEAR AS unused"
    )
    settings = InputSettings(columns={"user_id": "who.id", "query": "the.query"})
    pruned, parser = prepare_frame(frame, "log", settings, "UTC")
    assert pruned.columns == ["who", "ts", "the.query"]
    (row,) = parse_frame(pruned, parser).to_pylist()
    assert (row["user_id"], row["ts"]) == ("101", datetime(2026, 3, 13, 10, 5, tzinfo=UTC))
    with pytest.raises(LogFormatError, match=r"who\.id"):
        prepare_frame(frame, "log", InputSettings(), "UTC")
