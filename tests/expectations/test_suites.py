"""Every built-in expectation passes on valid rows, and fails on rows that violate it."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etl.schemas import ALL_TABLES, EVENTS, EXAMPLES, HISTORY, LABELS, USER_DAYS
from expectations.batches import BatchValidator
from expectations.gate import QualityGate
from expectations.suites import ExpectedTotals, build_accounting_suite, build_table_suite
from safro.history import HISTORY_FEATURES
from tests.expectations.rows import edit_valid_row
from tests.support.logs import get_day, get_time

EXPECTED = ExpectedTotals(1, get_day(5), unlabelled_days=(get_day(5),), min_gap_share=1)
VIOLATING_ROWS = {
    "day_matches_ts": {"ts": get_time(2), "last_ts": get_time(2)},
    "day_is_complete": {"day": get_day(6), "ts": get_time(6), "last_ts": get_time(6)},
    "one_position_per_candidate": {"positions": [1, 2]},
    "one_score_per_candidate": {"scores": {"click": [0.5], "order": []}},
    "one_feedback_value_per_candidate": {"feedback": {"click": [1.0, 0.0]}},
    "search_ends_after_it_starts": {"last_ts": get_time(-1)},
    "follow_ups_are_not_negative": {"follow_ups": -1},
    "follow_ups_are_fewer_than_searches": {"follow_ups": 1},
    "log_gap_sum_is_finite": {"log_gap_sum": math.inf},
    "own_baseline_is_finite": {"own_baseline_s": math.nan},
    "gap_is_finite": {"gap_s": -1.0},
    "baseline_is_positive": {"baseline_s": 0.0},
    "baseline_source_is_known": {"baseline_source": "guess"},
    "reformulated_is_no_quick_switch": {
        "reformulated": True,
        "quick_switch": True,
        "satisfaction": 0.0,
    },
    "satisfaction_is_between_0_and_1": {"satisfaction": math.nan},
    "reformulated_means_0": {"reformulated": True},
    "satisfaction_is_known_with_retained": {"satisfaction": None},
    "satisfaction_is_null_with_retained": {"retained": None, "day": get_day(5), "ts": get_time(5)},
    "retained_is_known_on_labelled_days": {"retained": None, "satisfaction": None},
    "retained_is_null_on_unlabelled_days": {"day": get_day(5), "ts": get_time(5)},
    "searches_within_a_day_have_gaps": {"gap_s": None},
    "active_days_7_fit_the_window": {"active_days_7": -1.0},
    "active_days_28_fit_the_window": {"active_days_28": 29.0, "searches_28": 29.0},
    "idle_days_fit_the_window": {"idle_days": 28.0},
    "active_days_grow_with_the_window": {"active_days_7": 2.0, "searches_7": 2.0},
    "searches_7_fill_active_days": {"searches_7": 0.0},
    "searches_28_fill_active_days": {"searches_28": 0.0},
    "follow_up_rate_is_between_0_and_1": {"follow_up_rate": 2.0},
    "mean_log_gap_is_finite": {"mean_log_gap": math.nan},
    "propensity_is_a_probability": {"propensity": 0.0},
    "candidates_are_not_empty": {"candidates": 0, "positions": b"", "scores": b"", "feedback": b""},
    "arrays_fit_the_candidates": {"candidates": 2},
    "split_is_known": {"split": "all"},
    "digest_is_keyed": {"digest": "user"},
}


def run_validator(validator, batches, column_types):
    gate = QualityGate()
    metrics = [validator.compute_metrics(rows) for rows in batches]
    gate.add_results("suite", "table", validator.evaluate_metrics(metrics, column_types))
    return gate.results


def find_failures(table, *edits, expected=EXPECTED):
    validator = BatchValidator(build_table_suite(table, expected))
    results = run_validator(validator, [edit_valid_row(table, *edits)], table.columns)
    return {result.name for result in results if not result.success}


def get_violating_row(name):
    if name.endswith("_is_present"):
        return {name.removesuffix("_is_present"): None}
    if name.endswith("_is_not_empty"):
        return {name.removesuffix("_is_not_empty"): ""}
    return VIOLATING_ROWS[name]


@pytest.mark.parametrize("table", ALL_TABLES, ids=lambda table: table.name)
def test_each_expectation_fails_on_its_violation_only(table):
    validator = BatchValidator(build_table_suite(table, EXPECTED))

    def list_failures(*edits, column_types=table.columns):
        rows = edit_valid_row(table, {}, *edits)[1:]  # a slice, whose arrays have an offset
        results = run_validator(validator, [rows], column_types)
        return [result.name for result in results if not result.success]

    names = [expectation.meta["name"] for expectation in validator.suite.expectations]
    assert list_failures({}) == []
    assert list_failures() == ["row_count"]
    assert list_failures({}, {}) == ["row_count", "key_is_unique"]
    assert list_failures({}, column_types=table.columns | {table.key[0]: "void"}) == ["schema"]
    assert list_failures({}, column_types={}) == ["schema"]
    for name in set(names) - {"row_count", "key_is_unique", "schema"}:
        # A column of nulls has no maximum.
        implied = ["day_is_complete"] * (name == "day_is_present" and "day_is_complete" in names)
        assert list_failures(get_violating_row(name)) == [name, *implied]


@pytest.mark.parametrize(
    ("table", "edit", "expected"),
    [
        (LABELS, {"gap_s": math.nan}, {"gap_is_finite"}),
        (LABELS, {"baseline_s": math.inf}, {"baseline_is_positive"}),
        (USER_DAYS, {"own_baseline_s": None}, set()),
        (HISTORY, dict.fromkeys(HISTORY_FEATURES), set()),
        (HISTORY, {"idle_days": math.nan}, {"idle_days_fit_the_window"}),
        (EVENTS, dict.fromkeys(["item_ids", "positions", "scores"]), set()),
        (EVENTS, {"item_ids": None, "scores": None}, {"one_position_per_candidate"}),
        (EVENTS, {"scores": {"click": None}}, {"one_score_per_candidate"}),
        (EXAMPLES, {"propensity": math.nan}, set()),
        (EXAMPLES, {"propensity": math.inf}, {"propensity_is_a_probability"}),
        (EXAMPLES, {"history": b""}, {"arrays_fit_the_candidates"}),
        (EXAMPLES, {"candidates": None}, {"arrays_fit_the_candidates"}),
        (EXAMPLES, {"weights": None}, {"arrays_fit_the_candidates"}),
    ],
)
def test_null_and_nan_are_told_apart(table, edit, expected):
    assert find_failures(table, edit) == expected


def test_empty_table_passes_only_if_it_is_expected():
    assert find_failures(LABELS, expected=replace(EXPECTED, row_count=0)) == set()
    assert find_failures(LABELS, expected=replace(EXPECTED, row_count=None)) == {"row_count"}


@settings(max_examples=6)
@given(
    edits=st.lists(st.sampled_from([{}, {"day": None}, *VIOLATING_ROWS.values()]), max_size=20),
    split_index=st.integers(0, 20),
)
def test_results_do_not_depend_on_the_batches(edits, split_index):
    rows = edit_valid_row(LABELS, *(edit | {"search_id": str(n)} for n, edit in enumerate(edits)))
    validator = BatchValidator(build_table_suite(LABELS, replace(EXPECTED, min_gap_share=0.9)))
    parts = [rows[:split_index], rows[split_index:]]
    whole = run_validator(validator, [rows], LABELS.columns)
    assert run_validator(validator, parts, LABELS.columns) == whole


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([3, 2], set()),
        ([3, 1], {"rows_add_up"}),
        ([], {"rows_add_up"}),
        ([6, -1], {"rows_are_not_negative"}),
    ],
)
def test_accounting_must_add_up(parts, expected):
    gate = QualityGate()
    gate.run_suite(*build_accounting_suite({"rows": (5, parts), "others": (0, [])}))
    assert {result.name for result in gate.list_failures()} == expected
