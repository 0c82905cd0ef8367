"""The user's expectations, which Great Expectations evaluates in Spark on a window of days."""

from collections import defaultdict
from datetime import date
from typing import TYPE_CHECKING, NamedTuple

import great_expectations.expectations as gxe
from great_expectations.exceptions import GreatExpectationsError
from great_expectations.expectations.expectation import Expectation
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration
from great_expectations.expectations.metadata_types import FailureSeverity

from etl.schemas import LABELS, Table
from expectations.gate import QualityGate
from expectations.settings import CustomExpectation, QualitySettings, list_columns
from expectations.suites import Expectations, build_suite
from expectations.tables import filter_days
from safro.errors import SettingsError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_LABEL_COLUMNS = {"retained", "satisfaction"}  # null until a later day is complete
# These judge a row by the other rows.
_RELATIVE_TYPES = (
    *(gxe.ExpectColumnValuesToBeUnique, gxe.ExpectCompoundColumnsToBeUnique),
    *(gxe.ExpectColumnValuesToBeIncreasing, gxe.ExpectColumnValuesToBeDecreasing),
    *(gxe.ExpectColumnValueZScoresToBeLessThan, gxe.ExpectColumnValuesToNotBeOutliers),
)


class Window(NamedTuple):
    """The rows that custom expectations see: those from `first_day` on, and those with no day."""

    first_day: date
    has_labelled_day: bool


def build_custom_expectations(settings: QualitySettings) -> dict[str, Expectations]:
    """Return the custom expectations by table name, or raise SettingsError for an invalid one."""
    tables: dict[str, Expectations] = defaultdict(dict)
    from_files = (custom for suite in settings.suites.values() for custom in suite)
    for custom in (*settings.expectations, *from_files):
        named = tables[custom.table]
        name = custom.name or f"custom_{len(named) + 1}"
        if name in named:
            raise SettingsError(f"Two custom expectations of {custom.table} are named {name!r}.")
        named[name] = _build_expectation(custom)
    return dict(tables)


def run_custom_expectations(
    gate: QualityGate,
    table: Table,
    expectations: Expectations,
    rows: DataFrame,
    window: Window,
    has_earlier_rows: bool,
) -> None:
    """Validate those of `rows` that are in `window`, all of which `rows` must include.

    If it `has_earlier_rows`, they must meet the expectations whose verdict on a row does not
    depend on the window, so that a backfill cannot publish a row that the user has ruled out.
    """
    if table == LABELS and not window.has_labelled_day:
        expectations = {
            name: expectation
            for name, expectation in expectations.items()
            if _LABEL_COLUMNS.isdisjoint(list_columns(expectation.dict()))
        }
    if expectations:
        suite = build_suite(f"{table.name}_custom", expectations)
        gate.run_spark_suite(suite, table.name, filter_days(rows, window.first_day))
    if has_earlier_rows and (per_row := {n: e for n, e in expectations.items() if _is_per_row(e)}):
        suite = build_suite(f"{table.name}_custom_earlier_days", per_row)
        gate.run_spark_suite(suite, table.name, rows.where(rows["day"] < window.first_day))


def _is_per_row(expectation: Expectation) -> bool:
    return getattr(expectation, "mostly", None) == 1 and not isinstance(
        expectation, _RELATIVE_TYPES
    )


def _build_expectation(custom: CustomExpectation) -> Expectation:
    try:
        return ExpectationConfiguration(
            type=custom.type,
            kwargs=dict(custom.kwargs),
            description=custom.description,
            severity=FailureSeverity(custom.severity),
        ).to_domain_obj()
    except (GreatExpectationsError, ValueError, TypeError) as error:
        reason = " ".join(str(error).split())
        raise SettingsError(
            f"Bad custom expectation of {custom.table}, {custom.type}: {reason}"
        ) from None
