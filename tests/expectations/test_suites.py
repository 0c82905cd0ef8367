"""Every expectation passes on valid rows, and fails on rows that violate it."""

import math
from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.schemas import ALL_TABLES, LABELS
from etl.tables.data_files import DataFileWriter
from etl.tables.lake import Lake
from expectations.gate import QualityGate
from expectations.results import read_validation
from expectations.rules import LabelPeriod, count_duplicate_keys, count_violations, get_rules
from expectations.suites import build_accounting_suite, build_table_suite
from safro.errors import QualityError, SettingsError
from safro.lake.manifest import Manifest
from safro_pipeline.settings import validate_settings
from safro_pipeline.steps.validation import TableAudit, store_results, validate_tables
from tests.support.logs import get_day, get_time
from tests.support.tables import build_rows

VALID_ROW = {
    **dict.fromkeys(["user_id", "search_id", "item_id", "source", "reason", "content"], "x"),
    **dict.fromkeys(["reformulated", "quick_switch", "final", "automated"], False),
    **dict.fromkeys(["active_days_7", "active_days_28", "searches_7", "searches_28"], 1.0),
    **dict.fromkeys(["idle_days", "follow_up_rate", "mean_log_gap", "log_gap_sum"], 0.0),
    "query": "secret",
    "ts": get_time(0),
    "last_ts": get_time(0),
    "day": get_day(0),
    "digest": "b2:" + "0" * 32,
    "searches": 1,
    "follow_ups": 0,
    "gap_s": 1.0,
    "baseline_s": 1.0,
    "baseline_source": "user",
    "retained": True,
    "satisfaction": 0.5,
    "propensity": 0.5,
    "split": "test",
    "row_hash": 0,
}
VALID_BY_TABLE = {
    "events": {"item_ids": ["a"], "positions": [1], "scores": {"click": [0.5]}},
    "examples": {"context": "{}", "item_ids": '["a"]', "candidates": 1, "positions": bytes(4)}
    | dict.fromkeys(["scores", "feedback", "weights", "history"], bytes(8)),
}
VIOLATING_ROWS = {
    "day_matches_ts": {"ts": get_time(2)},
    "day_is_complete": {"day": get_day(9)},
    "one_position_per_candidate": {"positions": [1, 2]},
    "one_score_per_candidate": {"scores": {"click": []}},
    "one_feedback_value_per_candidate": {"feedback": {"click": [1.0, 0.0]}},
    "search_ends_after_it_starts": {"last_ts": get_time(-1)},
    "follow_ups_are_fewer_than_searches": {"follow_ups": 1},
    "log_gap_sum_is_finite": {"log_gap_sum": math.inf},
    "own_baseline_is_finite": {"own_baseline_s": math.nan},
    "gap_is_finite": {"gap_s": -1.0},
    "baseline_is_positive": {"baseline_s": 0.0},
    "baseline_source_is_known": {"baseline_source": "guess"},
    "flags_are_present": {"final": None},
    "reformulated_is_no_quick_switch": {"reformulated": True, "quick_switch": True},
    "satisfaction_is_between_0_and_1": {"satisfaction": math.nan},
    "reformulated_means_0": {"reformulated": True},
    "satisfaction_is_null_with_retained": {"satisfaction": None},
    "retained_is_known_on_whole_days_only": {"retained": None, "satisfaction": None},
    "active_days_fit_the_window": {"active_days_28": 29.0},
    "searches_fill_active_days": {"searches_7": 0.0},
    "follow_up_rate_is_between_0_and_1": {"follow_up_rate": 2.0},
    "mean_log_gap_is_finite": {"mean_log_gap": math.nan},
    "label_is_known": {"satisfaction": None},
    "propensity_is_a_probability": {"propensity": 0.0},
    "arrays_fit_the_candidates": {"candidates": 2},
    "split_is_known": {"split": "all"},
    "digest_is_keyed": {"digest": "user"},
}
PERIOD = LabelPeriod(get_day(5), retention_days=(get_day(0),))


def edit_valid_row(table, *edits):
    valid = VALID_ROW | VALID_BY_TABLE.get(table.name, {})
    return build_rows(table, [valid | edit for edit in edits])


def find_failures(suite):
    gate = QualityGate()
    gate.run_suite(suite)
    return {result.name for result in gate.results if not result.success}


def find_table_failures(table, rows, expected_row_count=1):
    counts = count_violations(table, rows, PERIOD)
    return find_failures(build_table_suite(table, counts, expected_row_count, min_gap_count=1))


def validate_labels(spark, directory, *expectations):
    rows = edit_valid_row(LABELS, {})
    locations = [file.location for file in DataFileWriter(str(directory)).write_rows(LABELS, rows)]
    custom = [{"table": "labels", "type": name, "kwargs": kwargs} for name, kwargs in expectations]
    settings = validate_settings({"quality": {"expectations": custom}})
    audit = TableAudit(LABELS, count_violations(LABELS, rows, PERIOD), locations, 1)
    gate = validate_tables(spark, Lake(directory), Manifest(), settings, [audit])
    store_results(gate, Lake(directory), "label", Manifest())
    gate.require_success("Nothing was published.")


@pytest.mark.parametrize("table", ALL_TABLES, ids=lambda table: table.name)
def test_each_row_rule_fails_on_its_violation_only(table):
    rules = get_rules(table, PERIOD)
    edits = [VIOLATING_ROWS.get(name, {name.removesuffix("_is_present"): None}) for name in rules]
    assert not find_table_failures(table, edit_valid_row(table, {}))
    for name, edit in zip(rules, edits, strict=True):
        assert count_violations(table, edit_valid_row(table, {}, edit, {})[1:], PERIOD)[name] == 1
    rows = edit_valid_row(table, {}, {}, *edits)
    assert find_table_failures(table, rows) == {*rules, "row_count", "key_is_unique"}


@given(st.lists(st.tuples(st.sampled_from([None, 0, 1]), st.sampled_from(["a", "b", None]))))
def test_count_duplicate_keys_equals_a_set_difference(keys):
    schema = pa.schema({"row_hash": pa.int64(), "user_id": pa.string()})
    rows = pa.Table.from_pylist([dict(zip(schema.names, key, strict=True)) for key in keys], schema)
    assert count_duplicate_keys(rows) == len(keys) - len(set(keys))


def test_empty_table_and_null_column_fail():
    assert "row_count" in find_failures(build_table_suite(LABELS, Counter(), None))
    no_gaps = edit_valid_row(LABELS, {"gap_s": None})
    assert find_table_failures(LABELS, no_gaps) == {"searches_within_a_day_have_gaps"}


def test_wrong_schema_fails():
    rows = edit_valid_row(LABELS, {}).drop_columns("gap_s")
    assert "schema" in find_table_failures(LABELS, rows)
    assert "schema" in find_table_failures(LABELS, rows.append_column("gap_s", pa.array(["1"])))


@pytest.mark.parametrize(
    ("parts", "expected"),
    [([3, 2], set()), ([3, 1], {"rows_add_up"}), ([6, -1], {"rows_are_not_negative"})],
)
def test_accounting_must_add_up(parts, expected):
    assert find_failures(build_accounting_suite({"rows": (5, parts)})) == expected


@pytest.mark.filterwarnings("ignore:.*condition.*deprecated")
def test_custom_expectations_read_the_rows_and_quote_no_query(spark, tmp_path):
    in_set = {"column": "query", "value_set": ["a"]}
    bad_condition = {
        "column": "day",
        "row_condition": "int(query) > 0",
        "condition_parser": "spark",
    }
    with pytest.raises(QualityError) as failure:
        validate_labels(
            spark,
            tmp_path,
            ("expect_column_values_to_be_in_set", in_set),
            ("expect_column_distinct_values_to_be_in_set", in_set),
            ("expect_column_values_to_not_be_null", {"column": "day"}),
        )
    record = read_validation(str(tmp_path), "label")
    assert {result.name[:5] for result in record.results if not result.success} == {
        "own_1",
        "own_2",
    }
    assert "secret" not in f"{failure.value} {record}"

    with pytest.raises(QualityError, match="CAST_INVALID_INPUT") as failure:
        validate_labels(spark, tmp_path, ("expect_column_values_to_not_be_null", bad_condition))
    assert "secret" not in f"{failure.value} {read_validation(str(tmp_path), 'label')}"


@pytest.mark.parametrize(
    ("name", "kwargs", "cause"),
    [
        ("expect_miracles", {}, "expect_miracles"),
        ("expect_column_values_to_not_be_null", {"column": "satisfation"}, "satisfation"),
    ],
)
def test_unknown_expectation_or_column_is_a_settings_error(tmp_path, name, kwargs, cause):
    with pytest.raises(SettingsError, match=cause):
        validate_labels(None, tmp_path, (name, kwargs))
