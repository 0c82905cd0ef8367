"""Listing the expectations that a lake's tables must meet."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from etl.schemas import Table
from expectations.custom import build_custom_expectations
from expectations.suite_files import mark_built_in
from expectations.suites import ExpectedTotals, build_suite, build_table_suite
from safro_pipeline.context import StepContext
from safro_pipeline.steps.validation import get_expected_totals

if TYPE_CHECKING:
    from great_expectations import ExpectationSuite


def describe_suite(context: StepContext, table: Table) -> Iterator[str]:
    """Yield a line for each expectation of `table`: the built-in ones, then the custom ones."""
    custom = build_custom_expectations(context.settings.quality).get(table.name, {})
    for suite in (_build_built_in_suite(context, table), build_suite(table.name, custom)):
        entries: Any = suite.to_json_dict()["expectations"]
        for entry in entries:
            arguments = json.dumps(entry["kwargs"], ensure_ascii=False)
            yield f"{table.name}.{entry['meta']['name']}: {entry['type']} {arguments}"


def export_suite(context: StepContext, table: Table) -> str:
    """Return the built-in suite of `table` in Great Expectations' JSON format."""
    suite: Any = _build_built_in_suite(context, table).to_json_dict()
    for entry in suite["expectations"]:
        mark_built_in(entry)
    return json.dumps(suite, indent=2)


def _build_built_in_suite(context: StepContext, table: Table) -> ExpectationSuite:
    manifest = context.published
    totals = get_expected_totals(manifest, context.settings, None) if manifest else ExpectedTotals()
    return build_table_suite(table, totals)
