"""Readouts of synthetic tests that have the faults of real data. No Spark."""

from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.jobs.user_sums.assignments import Assignments
from etl.jobs.user_sums.cohorts import compute_cohort_weights, find_cohort_starts
from safro_pipeline.settings import Settings, validate_settings
from tests.support.synthetic_experiments import (
    SCENARIOS,
    USER_COUNT,
    add_crawlers,
    add_huge_order,
    create_test,
    read_out_test,
)

DEFAULTS = Settings()
REVENUE = "feedback:revenue"


def add_activity(test, daily_shares):
    """Give each day's share of the treated users an active day, or take it if negative."""
    active, shares = test.columns["active"], np.asarray(daily_shares)
    is_changed = test.is_treated[:, None] & (test.rng.random(active.shape) < np.abs(shares))
    active[:] = np.where(is_changed, shares > 0, active)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_identical_arms_show_no_effect(scenario):
    SCENARIOS[scenario](test := create_test(0))
    result = read_out_test(test, DEFAULTS)
    assert result.verdict == "inconclusive"
    assert {check.status for check in result.guardrails.values()} <= {"passed", "unproved"}
    assert not any(effect.difference.excludes_zero for effect in result.metrics.values())


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_real_loss_is_found(scenario):
    SCENARIOS[scenario](test := create_test(1))
    test.columns["feedback:click"][test.is_treated] *= 0.7
    assert read_out_test(test, DEFAULTS).guardrails["click"].status == "violated"


@pytest.mark.parametrize("order_count", [1, 3])
def test_huge_orders_do_not_hide_a_loss(order_count):
    add_activity(test := create_test(2), 0.2)
    revenue, users = test.columns[REVENUE], np.flatnonzero(test.is_treated)[:order_count]
    revenue[test.is_treated] *= 0.5
    revenue[users, 0] += 3 * revenue[test.is_treated].sum() / order_count
    result = read_out_test(test, DEFAULTS)
    effect = result.metrics["revenue_per_user"]
    assert (result.verdict, effect.treatment > effect.control) == ("worse", True)
    assert "75% of the revenue in arm new" in result.reason


def test_many_large_orders_in_one_arm_are_an_effect():
    revenue = (test := create_test(2)).columns[REVENUE]
    revenue[np.flatnonzero(~test.is_treated)[:30], 0] += revenue.sum() / 30
    result = read_out_test(test, DEFAULTS)
    assert result.metrics["revenue_per_user"].outlier_shares == (0, 0)
    assert result.guardrails["revenue"].status == "violated"


@pytest.mark.parametrize("add_fault", [add_huge_order, add_crawlers, lambda t: add_crawlers(t, 12)])
def test_outliers_change_no_guardrail(add_fault):
    expected = read_out_test(test := create_test(3), DEFAULTS)
    add_fault(test)
    result = read_out_test(test, DEFAULTS)
    assert result.guardrails == expected.guardrails
    assert ("Outliers" in expected.reason, "Outliers" in result.reason) == (False, True)


@pytest.mark.parametrize(
    ("early", "late", "verdict", "trend"),
    [
        (0.4, -0.15, "inconclusive", "reversed"),
        (0.4, 0.1, "better", "faded"),
        (-0.4, 0.1, "worse", "reversed"),
        (0.2, 0.2, "better", None),
    ],
)
def test_verdict_states_a_change_of_the_effect(early, late, verdict, trend):
    add_activity(test := create_test(4), np.repeat([early, late], 7))
    result = read_out_test(test, DEFAULTS)
    assert result.verdict == verdict
    assert f"The effect {trend}" in result.reason if trend else "The effect" not in result.reason


@pytest.mark.parametrize(
    ("direction", "sign", "factor", "verdict"),
    [
        ("decrease", 1, 1.3, "worse"),
        ("decrease", 1, 0.7, "better"),
        ("increase", -1, 1.3, "worse"),
        ("increase", -1, 0.7, "better"),
        ("decrease", -1, 1.3, "better"),
    ],
)
def test_direction_and_sign_of_an_objective(direction, sign, factor, verdict):
    test = create_test(5)
    test.columns["feedback:click"] *= sign * np.where(test.is_treated, factor, 1)[:, None]
    settings = {
        "feedback": {"click": {"direction": direction}},
        "experiment": {"primary_metric": "click_per_search"},
    }
    result = read_out_test(test, validate_settings(settings))
    change = result.metrics["click_per_search"].relative
    assert change.low < sign * (factor - 1) < change.high
    status = {"worse": "violated", "better": "passed"}[verdict]
    assert (result.verdict, result.guardrails["click"].status) == (verdict, status)


def test_rise_from_zero_violates_a_decrease_guardrail():
    (test := create_test(5)).columns["feedback:order"][~test.is_treated] = 0
    settings = validate_settings({"feedback": {"order": {"direction": "decrease"}}})
    assert read_out_test(test, settings).guardrails["order"].status == "violated"


@pytest.mark.parametrize(
    ("matched_factor", "missed_share", "verdict"), [(1, 0.2, "invalid"), (1.5, 0, "inconclusive")]
)
def test_arms_that_lose_different_shares_of_feedback_are_invalid(
    matched_factor, missed_share, verdict
):
    """Both arms also have rows that never match, so more clicks alone raise the match rate."""
    test = create_test(6)
    clicks, is_treated = test.columns["feedback:click"], test.is_treated[:, None]
    missed = clicks * missed_share * is_treated
    matched = clicks * np.where(is_treated, matched_factor, 1) - missed
    missed += test.columns["active"]
    test.columns |= {"matched:click": matched, "unmatched:click": missed}
    test.columns["rows:click"] = matched + missed
    result = read_out_test(test, DEFAULTS)
    assert result.metrics["click_match_rate"].difference.excludes_zero
    assert (result.verdict, "match rate" in result.reason) == (verdict, verdict == "invalid")


def test_arms_with_no_common_exposure_period_are_invalid():
    test = create_test(7)
    test.exposure_days = 3 * test.is_treated
    result = read_out_test(test, DEFAULTS)
    assert (result.verdict, "exposed_at" in result.reason) == ("invalid", True)


def test_cohorts_start_where_the_split_changes():
    shares = np.repeat([0.01, 0.1, 0.5], [3, 4, 7])
    treated = np.random.default_rng(0).binomial(USER_COUNT, shares)
    assert find_cohort_starts(np.c_[USER_COUNT - treated, treated]) == [0, 3, 7]
    assert find_cohort_starts(np.c_[USER_COUNT - treated, treated][7:]) == [0]


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 999)), max_size=6))
def test_cohort_weights_give_both_arms_the_same_composition(rows):
    sizes = np.array([(3, 70), *rows])
    weighted = compute_cohort_weights(sizes) * sizes
    first, second = (weighted / weighted.sum(axis=0)).T
    assert first == pytest.approx(second)


@pytest.mark.parametrize("is_split_equal", [False, True])
def test_user_keeps_the_arm_of_their_first_exposure(is_split_equal):
    rows = [("a", "new", 2), ("a", "old", 1), ("b", "new", None), ("b", "old", 9), ("c", "old", 9)]
    rows += [("tie", "new", 1), ("tie", "old", 1)]
    users, arms, days = zip(*rows, strict=True)
    times = [day and datetime(2026, 1, day, tzinfo=UTC) for day in days]
    table = pa.table({"user_id": users, "arm": arms, "exposed_at": times})
    result = Assignments.from_rows(
        table, date(2026, 1, 1), date(2026, 1, 8), "UTC", 1, is_split_equal
    )
    groups = {row["user_id"]: result.arms[row["group"]] for row in result.rows.to_pylist()}
    assert (groups.pop("tie", None) is None) == is_split_equal
    assert (groups, result.overlap_count) == ({"a": "old", "b": "new"}, 2)
