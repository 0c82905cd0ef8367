"""The built-in Great Expectations suite of each table. `safro suite` prints them.

As everywhere in Great Expectations, only the expectations about nulls look at nulls. A NaN is no
null here: it is outside every range.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import great_expectations.expectations as gxe
import pyarrow as pa
from great_expectations import ExpectationSuite
from great_expectations.expectations.expectation import Expectation
from great_expectations.expectations.row_conditions import Column, OrCondition

from etl.schemas import LABELS, SEARCHES, USER_DAYS, Table
from expectations import plugins
from safro.history import HISTORY_FEATURES

type Expectations = dict[str, Expectation]  # by name


@dataclass(frozen=True)
class ExpectedTotals:
    """What the manifest, or an earlier job, says about the rows to validate."""

    row_count: int | None = None  # None accepts any number but 0
    through: date = date.max
    unlabelled_days: tuple[date, ...] = ()  # the days whose `retained` cannot be known
    min_gap_share: float = 0  # of the searches, those that a later search of the day follows


def build_table_suite(table: Table, expected: ExpectedTotals) -> ExpectationSuite:
    """Return the suite of `table`. Each expectation has its name in `meta`."""
    expectations: Expectations = {
        "row_count": gxe.ExpectTableRowCountToBeBetween(
            min_value=1 if expected.row_count is None else expected.row_count,
            max_value=expected.row_count,
        ),
        "schema": plugins.ExpectTableColumnTypesToMatch(
            column_types=table.columns, description="Each column must have its declared type."
        ),
        "key_is_unique": gxe.ExpectCompoundColumnsToBeUnique(
            column_list=list(table.key), ignore_row_if="never"
        )
        if len(table.key) > 1
        else gxe.ExpectColumnValuesToBeUnique(column=table.key[0]),
        **_ROW_EXPECTATIONS[table.name](),
    }
    if table in (SEARCHES, USER_DAYS, LABELS):
        expectations["day_is_complete"] = gxe.ExpectColumnMaxToBeBetween(
            column="day", max_value=expected.through
        )
    if table == LABELS:
        expectations |= _expect_label_coverage(expected)
    return build_suite(table.name, expectations)


def build_accounting_suite(
    row_sums: Mapping[str, tuple[int, Sequence[int]]],
) -> tuple[ExpectationSuite, pa.Table]:
    """Return the suite that requires each named (total, parts) to add up, and its rows.

    Each name is a column that holds its parts, padded with zeros.
    """
    expectations: Expectations = {}
    for name, (total, _) in row_sums.items():
        expectations[f"{name}_add_up"] = gxe.ExpectColumnSumToBeBetween(
            column=name, min_value=total, max_value=total
        )
        expectations[f"{name}_are_not_negative"] = gxe.ExpectColumnValuesToBeBetween(
            column=name, min_value=0
        )
    row_count = 1 + max(len(parts) for _, parts in row_sums.values())
    columns = {
        name: pa.array([*parts, *[0] * (row_count - len(parts))], pa.int64())
        for name, (_, parts) in row_sums.items()
    }
    return build_suite("accounting", expectations), pa.table(columns)


def build_suite(name: str, expectations: Expectations) -> ExpectationSuite:
    """Return `expectations` as a suite, with the name of each in its `meta`."""
    for expectation_name, expectation in expectations.items():
        expectation.meta = {**(expectation.meta or {}), "name": expectation_name}
    return ExpectationSuite(name, expectations=list(expectations.values()))


def _expect_present(*columns: str, **kwargs: Any) -> Expectations:
    return {
        f"{name}_is_present": gxe.ExpectColumnValuesToNotBeNull(column=name, **kwargs)
        for name in columns
    }


def _expect_text(*columns: str) -> Expectations:
    # An expectation about lengths would convert every value to a Python string.
    return _expect_present(*columns) | {
        f"{name}_is_not_empty": gxe.ExpectColumnValuesToNotBeInSet(
            column=name, value_set=[""], description="values must not be empty."
        )
        for name in columns
    }


def _expect_between(column: str, low: float, high: float, **kwargs: Any) -> Expectation:
    return gxe.ExpectColumnValuesToBeBetween(column=column, min_value=low, max_value=high, **kwargs)


def _expect_finite(column: str, *, is_positive: bool = False) -> Expectation:
    description = f"values must be finite and {'positive' if is_positive else 'at least 0'}."
    return _expect_between(
        column, 0, sys.float_info.max, strict_min=is_positive, description=description
    )


def _expect_order(smaller: str, larger: str, *, or_equal: bool = True) -> Expectation:
    return gxe.ExpectColumnPairValuesAToBeGreaterThanB(
        column_A=larger,
        column_B=smaller,
        or_equal=or_equal,
        ignore_row_if="either_value_is_missing",
    )


def _expect_one_of(column: str, *values: Any, **kwargs: Any) -> Expectation:
    return gxe.ExpectColumnValuesToBeInSet(column=column, value_set=list(values), **kwargs)


def _expect_time() -> Expectations:
    return _expect_present("day", "ts") | {
        "day_matches_ts": plugins.ExpectDayToMatchTimestamp(
            column_list=["day", "ts"], description="ts must fall on day in some time zone."
        )
    }


def _expect_search() -> Expectations:
    return _expect_text("search_id", "user_id", "query") | _expect_time()


def _expect_events() -> Expectations:
    columns = {"position": "positions", "score": "scores", "feedback_value": "feedback"}
    return {
        **_expect_text("user_id", "query"),
        **_expect_time(),
        **{
            f"one_{noun}_per_candidate": plugins.ExpectOneValuePerCandidate(
                column_list=[column, "item_ids"],
                description=f"{column} must have one value for each of item_ids.",
            )
            for noun, column in columns.items()
        },
    }


def _expect_searches() -> Expectations:
    return {
        **_expect_search(),
        **_expect_present("last_ts"),
        "search_ends_after_it_starts": _expect_order("ts", "last_ts"),
    }


def _expect_user_days() -> Expectations:
    return {
        **_expect_text("user_id"),
        **_expect_present("day", "searches", "follow_ups", "log_gap_sum", "automated"),
        "follow_ups_are_not_negative": gxe.ExpectColumnValuesToBeBetween(
            column="follow_ups", min_value=0
        ),
        "follow_ups_are_fewer_than_searches": _expect_order(
            "follow_ups", "searches", or_equal=False
        ),
        "log_gap_sum_is_finite": _expect_finite("log_gap_sum"),
        "own_baseline_is_finite": _expect_finite("own_baseline_s"),
    }


def _expect_labels() -> Expectations:
    is_reformulated = Column("reformulated") == True  # noqa: E712
    return {
        **_expect_search(),
        **_expect_present("baseline_s", "baseline_source"),
        **_expect_present("reformulated", "quick_switch", "final", "automated"),
        "gap_is_finite": _expect_finite("gap_s"),
        "baseline_is_positive": _expect_finite("baseline_s", is_positive=True),
        "baseline_source_is_known": _expect_one_of(
            "baseline_source", "user", "population", "default"
        ),
        "reformulated_is_no_quick_switch": _expect_one_of(
            "quick_switch", False, row_condition=is_reformulated
        ),
        "satisfaction_is_between_0_and_1": _expect_between("satisfaction", 0, 1),
        "reformulated_means_0": _expect_one_of("satisfaction", 0.0, row_condition=is_reformulated),
        "satisfaction_is_known_with_retained": gxe.ExpectColumnValuesToNotBeNull(
            column="satisfaction", row_condition=Column("retained").is_not_null()
        ),
        "satisfaction_is_null_with_retained": gxe.ExpectColumnValuesToBeNull(
            column="satisfaction", row_condition=Column("retained").is_null()
        ),
    }


def _expect_label_coverage(expected: ExpectedTotals) -> Expectations:
    days = [str(day) for day in expected.unlabelled_days]
    return {
        "retained_is_known_on_labelled_days": gxe.ExpectColumnValuesToNotBeNull(
            column="retained", row_condition=Column("day").is_not_in(days)
        ),
        "retained_is_null_on_unlabelled_days": gxe.ExpectColumnValuesToBeNull(
            column="retained", row_condition=Column("day").is_in(days)
        ),
        "searches_within_a_day_have_gaps": gxe.ExpectColumnValuesToNotBeNull(
            column="gap_s", mostly=expected.min_gap_share
        ),
    }


def _expect_history() -> Expectations:
    # A user with no recent search has none of the features, and any other has all of them.
    has_feature = OrCondition(conditions=[Column(name).is_not_null() for name in HISTORY_FEATURES])
    return {
        **_expect_text("user_id"),
        **_expect_present(*HISTORY_FEATURES, row_condition=has_feature),
        "active_days_7_fit_the_window": _expect_between("active_days_7", 0, 7),
        "active_days_28_fit_the_window": _expect_between("active_days_28", 1, 28),
        "idle_days_fit_the_window": _expect_between("idle_days", 0, 27),
        "active_days_grow_with_the_window": _expect_order("active_days_7", "active_days_28"),
        "searches_7_fill_active_days": _expect_order("active_days_7", "searches_7"),
        "searches_28_fill_active_days": _expect_order("active_days_28", "searches_28"),
        "follow_up_rate_is_between_0_and_1": _expect_between("follow_up_rate", 0, 1),
        "mean_log_gap_is_finite": _expect_finite("mean_log_gap"),
    }


def _expect_examples() -> Expectations:
    return {
        **_expect_text("search_id", "user_id", "query", "context", "item_ids"),
        **_expect_present("satisfaction", "reformulated", "retained", "propensity", "split"),
        "satisfaction_is_between_0_and_1": _expect_between("satisfaction", 0, 1),
        "propensity_is_a_probability": _expect_between(
            "propensity",
            0,
            1,
            strict_min=True,
            row_condition=Column("propensity") == Column("propensity"),  # false for NaN
            description="values must be above 0 and at most 1, or NaN where none was logged.",
        ),
        "candidates_are_not_empty": gxe.ExpectColumnValuesToBeBetween(
            column="candidates", min_value=1
        ),
        "arrays_fit_the_candidates": plugins.ExpectPackedArraysToFitCandidates(
            column_list=["candidates", "positions", "scores", "feedback", "weights", "history"],
            description="positions, scores and feedback must fit candidates and weights, and "
            "history must not be empty.",
        ),
        "split_is_known": _expect_one_of("split", "train", "validation", "test"),
    }


def _expect_forgotten() -> Expectations:
    return _expect_present("digest") | {
        "digest_is_keyed": gxe.ExpectColumnValuesToMatchRegex(
            column="digest", regex="^b2:[0-9a-f]{32}$"
        )
    }


_ROW_EXPECTATIONS = {
    "events": _expect_events,
    "feedback": lambda: _expect_text("search_id", "item_id"),
    "activity": lambda: _expect_text("user_id") | _expect_time(),
    "rejects": lambda: _expect_text("source", "reason", "content"),
    "searches": _expect_searches,
    "user_days": _expect_user_days,
    "labels": _expect_labels,
    "history": _expect_history,
    "examples": _expect_examples,
    "forgotten": _expect_forgotten,
}
