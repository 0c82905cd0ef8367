"""Suites on data files and on DataFrames, and the Data Docs of their results."""

import html
import math
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etl.schemas import EVENTS, LABELS
from etl.tables.data_files import DataFileWriter
from expectations import tables
from expectations.custom import Window, build_custom_expectations, run_custom_expectations
from expectations.data_docs import write_data_docs
from expectations.gate import QualityGate
from expectations.settings import QualitySettings
from expectations.suites import ExpectedTotals
from expectations.tables import TableFiles, validate_files, validate_frame
from tests.expectations.rows import edit_valid_row
from tests.support.logs import get_day, get_time

FAULTS = {
    "labels": [{}, {"search_id": "nan", "satisfaction": math.nan}],
    "events": [{}, {"row_hash": 1, "scores": {"click": []}}],
}


def list_failures(gate):
    return {f"{result.table}.{result.name}": result.observed for result in gate.list_failures()}


def run_custom(rows, *entries, window=None):
    """Return a gate with the results of (type, kwargs, other keys) entries on rows of `labels`."""
    expectations = [
        {"table": "labels", "type": f"expect_{kind}", "kwargs": kwargs, **dict(*others)}
        for kind, kwargs, *others in entries
    ]
    custom = build_custom_expectations(QualitySettings(expectations=expectations))["labels"]
    gate = QualityGate()
    run_custom_expectations(
        gate, LABELS, custom, rows, window or Window(get_day(0), True), bool(window)
    )
    return gate


def read_pages(gate, directory):
    write_data_docs(gate.validations, str(directory))
    return "".join(page.read_text() for page in directory.iterdir())


@pytest.mark.parametrize(
    "max_driver_bytes",
    [1 << 20, pytest.param(0, marks=[pytest.mark.slow, pytest.mark.ci])],
    ids=["driver", "tasks"],
)
def test_files_and_frames_give_the_same_failures(spark, tmp_path, monkeypatch, max_driver_bytes):
    monkeypatch.setattr(tables, "MAX_DRIVER_FILE_BYTES", max_driver_bytes)
    monkeypatch.setattr(tables, "MAX_DRIVER_FRAME_BYTES", max_driver_bytes)
    writer, inputs, file_gate, frame_gate = (
        DataFileWriter(str(tmp_path)),
        [],
        QualityGate(),
        QualityGate(),
    )
    for table in (LABELS, EVENTS):
        parts = [edit_valid_row(table, *FAULTS[table.name]), edit_valid_row(table, {})]
        files = [file for rows in parts for file in writer.write_rows(table, rows)]
        inputs.append(TableFiles(table, files, ExpectedTotals(3)))
        rows = spark.read.schema(table.ddl).parquet(str(tmp_path / table.name))
        frame_gate.add_results(table.name, table.name, validate_frame(inputs[-1], rows))
    validate_files(file_gate, spark, inputs)
    assert file_gate.results == frame_gate.results
    assert list_failures(file_gate) == {
        "labels.key_is_unique": 2,
        "labels.satisfaction_is_between_0_and_1": 1,
        "events.key_is_unique": 2,
        "events.one_score_per_candidate": 1,
    }


def test_stored_column_of_another_type_fails(spark, tmp_path):
    (file,) = DataFileWriter(str(tmp_path)).write_rows(LABELS, edit_valid_row(LABELS, {}))
    rows = pq.ParquetFile(file.location).read().drop_columns("gap_s")
    pq.write_table(rows.append_column("gap_s", pa.array(["1"])), file.location)
    gate, source = QualityGate(), TableFiles(LABELS, [file], ExpectedTotals())
    validate_files(gate, spark, [source])
    results = validate_frame(source, spark.read.parquet(str(tmp_path / "labels")))
    gate.add_results("labels", "labels", results)
    failures = [(result.name, result.observed_text) for result in gate.list_failures()]
    assert failures == [("schema", "gap_s string")] * 2


def test_data_docs_show_columns_and_observed_values_and_no_row(tmp_path, caplog):
    rows = edit_valid_row(LABELS, {}, {}, {"baseline_source": "secret", "reformulated": True}, {})
    files = DataFileWriter(str(tmp_path / "lake")).write_rows(LABELS, rows)
    gate = QualityGate()
    validate_files(gate, None, [TableFiles(LABELS, files, ExpectedTotals())])
    pages = read_pages(gate, tmp_path / "docs")
    text = " ".join(html.unescape(re.sub("<[^>]*>", " ", pages)).split())
    assert "If reformulated == True , then values must belong to this set: 0.0" in text
    assert "25% of 4 total rows. 25% unexpected baseline_source_is_known" in text
    assert f"{get_day(0)} day_is_complete" in text
    assert "secret" not in f"{pages} {gate.results}"
    assert "Exception" not in caplog.text  # Great Expectations logs what it cannot render


def test_custom_expectations_see_the_window_and_earlier_rows_one_by_one(spark):
    earlier = {"day": get_day(-1), "ts": get_time(-1), "gap_s": 100.0, "satisfaction": None}
    rows = spark.createDataFrame(edit_valid_row(LABELS, {}, earlier, earlier))
    short_gap = {"column": "gap_s", "max_value": 10}
    gate = run_custom(
        rows,
        ("column_mean_to_be_between", short_gap),
        ("column_values_to_be_unique", {"column": "search_id"}),
        ("column_values_to_be_between", short_gap | {"mostly": 0.9}),
        ("column_values_to_be_between", short_gap, {"name": "short_gap"}),
        ("column_mean_to_be_between", {"column": "satisfaction", "max_value": 0}),
        window=Window(get_day(0), has_labelled_day=False),
    )
    assert list_failures(gate) == {"labels.short_gap": 2}
    assert len(gate.results) == 5


@pytest.mark.filterwarnings("ignore:.*condition.*deprecated")
def test_custom_expectations_quote_no_row_and_render_as_text(spark, tmp_path, capfd, caplog):
    rows = spark.createDataFrame(edit_valid_row(LABELS, {}))
    in_set = {"column": "query", "value_set": ["<u>a"]}
    markup = {"name": "<u>name", "description": "<u>description", "severity": "warning"}
    bad_condition = {
        "column": "day",
        "row_condition": "int(query) > 0",
        "condition_parser": "spark",
    }
    gate = run_custom(
        rows,
        ("column_values_to_be_in_set", in_set),
        ("column_distinct_values_to_be_in_set", in_set),
        ("column_values_to_be_null", {"column": "user_id"}, markup),
    )
    assert list_failures(gate).keys() == {"labels.custom_1", "labels.custom_2"}
    broken = run_custom(rows, ("column_values_to_not_be_null", bad_condition, markup))
    assert [result.error for result in broken.list_failures()] == ["[CAST_INVALID_INPUT]"]
    pages = read_pages(gate, tmp_path / "a") + read_pages(broken, tmp_path / "b")
    assert "&lt;u&gt;description" in pages
    assert "<u>" not in pages
    output = f"{pages} {gate.results} {broken.results} {capfd.readouterr()} {caplog.text}"
    assert "secret" not in output
