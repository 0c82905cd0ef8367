"""The Great Expectations suites of a table and of a run's row accounting.

Tasks evaluate the row rules on the rows that they write, and return counts. The built-in suites
validate those counts, so their results cannot hold a query. Custom expectations read the rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import great_expectations.expectations as gxe
import pandas as pd
from great_expectations.exceptions import GreatExpectationsError
from great_expectations.expectations.expectation import Expectation
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

from etl.schemas import Table
from expectations.rules import GAP_COUNT, KEY_RULE, ROW_COUNT, SCHEMA_RULE, LabelPeriod, get_rules
from expectations.settings import CustomExpectation
from safro.errors import SettingsError


class Range(NamedTuple):
    """An observed number and its inclusive bounds. None is no bound."""

    observed: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Suite:
    name: str  # unique within a gate
    table: str
    batch: Any  # a Spark or pandas DataFrame
    expectations: dict[str, Expectation]


def build_range_suite(name: str, ranges: Mapping[str, Range]) -> Suite:
    """Return a suite with one expectation for each named range."""
    expectations: dict[str, Expectation] = {
        column: gxe.ExpectColumnSumToBeBetween(column=column, min_value=low, max_value=high)
        for column, (_, low, high) in ranges.items()
    }
    batch = pd.DataFrame([{column: bounded.observed for column, bounded in ranges.items()}])
    return Suite(name, name, batch, expectations)


def build_table_suite(
    table: Table, counts: Mapping[str, int], expected_row_count: int | None, min_gap_count: int = 0
) -> Suite:
    """Return the suite over the summed `counts` of `count_violations`.

    An `expected_row_count` of None accepts any number but 0. `min_gap_count` applies to `labels`.
    """
    min_row_count = 1 if expected_row_count is None else expected_row_count
    ranges = {ROW_COUNT: Range(counts.get(ROW_COUNT, 0), min_row_count, expected_row_count)}
    for rule in (SCHEMA_RULE, KEY_RULE, *get_rules(table, LabelPeriod())):
        ranges[rule] = Range(counts.get(rule, 0), 0, 0)
    if table.name == "labels":
        gap_count = counts.get(GAP_COUNT, 0)
        ranges["searches_within_a_day_have_gaps"] = Range(gap_count, min_gap_count, None)
    return build_range_suite(table.name, ranges)


def build_accounting_suite(row_sums: Mapping[str, tuple[int, Sequence[int]]]) -> Suite:
    """Return the suite that requires each named (total, parts) to add up, with no negative part."""
    ranges = {}
    for name, (total, parts) in row_sums.items():
        ranges[f"{name}_add_up"] = Range(sum(parts), total, total)
        ranges[f"{name}_are_not_negative"] = Range(min(parts, default=0), 0, None)
    return build_range_suite("accounting", ranges)


def build_custom_expectations(
    table: Table, configured: Sequence[CustomExpectation]
) -> dict[str, Expectation]:
    """Return the table's custom expectations by name, or raise SettingsError for an invalid one."""
    return {
        f"own_{number}_{custom.type}": _build_custom_expectation(custom)
        for number, custom in enumerate(configured, start=1)
        if custom.table == table.name
    }


def _build_custom_expectation(custom: CustomExpectation) -> Expectation:
    try:
        return ExpectationConfiguration(type=custom.type, kwargs=custom.kwargs).to_domain_obj()
    except (GreatExpectationsError, ValueError, TypeError) as error:
        reason = " ".join(str(error).split())
        raise SettingsError(f"Bad setting quality.expectations, {custom.type}: {reason}") from None
