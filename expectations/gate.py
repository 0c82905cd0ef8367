"""Collecting the results of suites, and stopping the pipeline when an expectation fails."""

import logging
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import great_expectations as gx
import pyarrow as pa
from great_expectations.core import ExpectationSuiteValidationResult, ExpectationValidationResult
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)
from great_expectations.validator.validation_statistics import calc_validation_statistics
from pyspark.logger import PySparkLogger

from expectations.batches import BatchValidator
from expectations.results import ExpectationResult
from expectations.settings import list_columns
from safro.errors import QualityError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

logger = logging.getLogger(__name__)

_RESULT_FORMAT = {"result_format": "BASIC", "partial_unexpected_count": 0}  # no row values
_ERROR_CLASS = re.compile(r"\[[A-Z]+_[A-Z_.]+\]|\b[A-Z]\w+(?:Error|Exception)(?=:)")


class QualityGate:
    """Collects the results of several suites."""

    def __init__(self) -> None:
        self.validations: dict[str, ExpectationSuiteValidationResult] = {}  # by suite name
        self.results: list[ExpectationResult] = []

    def add_results(
        self, suite_name: str, table_name: str, results: Sequence[ExpectationValidationResult]
    ) -> None:
        """Add the `results` of one suite, which must hold no text of any row."""
        statistics = calc_validation_statistics(list(results))
        self.validations[suite_name] = ExpectationSuiteValidationResult(
            statistics.success,
            list(results),
            suite_name,
            statistics=statistics._asdict(),
            meta={
                "batch_spec": {"data_asset_name": table_name},
                "great_expectations_version": gx.__version__,
            },
        )
        self.results += [_convert_result(table_name, result) for result in results]

    def run_suite(self, suite: gx.ExpectationSuite, rows: pa.Table) -> None:
        """Validate `rows`, which are totals or metrics, in this process."""
        validator = BatchValidator(suite)
        results = validator.evaluate_metrics([validator.compute_metrics(rows)], {})
        self.add_results(suite.name, suite.name, results)

    def run_spark_suite(self, suite: gx.ExpectationSuite, table_name: str, rows: DataFrame) -> None:
        """Validate `rows` with the Spark engine, which can evaluate any expectation."""
        # These log the messages of errors, which quote rows.
        logging.getLogger("great_expectations").setLevel(logging.CRITICAL)
        for name in ("DataFrameQueryContextLogger", "SQLQueryContextLogger"):
            PySparkLogger.getLogger(name).disabled = True
        config = DataContextConfig(
            store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
            analytics_enabled=False,
            progress_bars=ProgressBarsConfig(globally=False),
        )
        context = gx.get_context(project_config=config, mode="ephemeral")
        asset = context.data_sources.add_spark("lake", persist=False).add_dataframe_asset(
            table_name
        )
        batch = asset.add_batch_definition_whole_dataframe("window").get_batch({"dataframe": rows})
        results = batch.validate(suite, result_format=_RESULT_FORMAT).results
        for result in results:
            _remove_row_values(result)
        self.add_results(suite.name, table_name, results)

    def list_failures(self) -> list[ExpectationResult]:
        """Return the results of the critical expectations that failed."""
        return [result for result in self.results if result.is_critical and not result.success]

    def require_success(self, consequence: str) -> None:
        """Raise QualityError, with `consequence`, if a critical expectation failed. Log others."""
        for result in self.results:
            if not result.is_critical and not result.success:
                logger.warning(f"Warning: {result}")
        if failures := self.list_failures():
            lines = "".join(f"\n  {failure}" for failure in failures)
            raise QualityError(f"Validation failed. {consequence}{lines}")


def _remove_row_values(result: ExpectationValidationResult) -> None:
    """Keep only numbers, and the class of an error: any text may quote a query."""
    result.result = {
        name: value for name, value in result.result.items() if isinstance(value, int | float)
    }
    details = str(result.exception_info)
    classes = _ERROR_CLASS.findall(details.replace("\\n", "\n"))
    error = next((name for name in classes if name.startswith("[")), min(classes, default="error"))
    has_error = re.search(r"raised_exception\W+True", details) is not None
    result.exception_info = {
        "raised_exception": has_error,
        "exception_message": error if has_error else None,
        "exception_traceback": "",
    }


def _convert_result(table_name: str, result: ExpectationValidationResult) -> ExpectationResult:
    config, values = result.expectation_config, result.result
    assert config is not None and config.meta is not None
    observed = values.get("observed_value", values.get("unexpected_count"))
    is_text = not isinstance(observed, int | float | None)
    min_value, max_value = (
        bound if isinstance(bound, int | float) and "element_count" not in values else None
        for bound in map(config.kwargs.get, ("min_value", "max_value"))
    )
    error = result.exception_info.get("exception_message")
    return ExpectationResult(
        table=table_name,
        name=config.meta["name"],
        type=config.type,
        success=bool(result.success),
        observed=None if is_text else observed,
        min_value=min_value,
        max_value=max_value,
        error=error,
        columns=tuple(list_columns(config.kwargs)),
        row_count=values.get("element_count"),
        observed_text=str(observed) if is_text else None,
        is_critical=config.severity == "critical" or error is not None,
    )
