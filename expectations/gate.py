"""Running suites with Great Expectations, and stopping the pipeline when one fails."""

import logging
import re
from typing import Any

import great_expectations as gx
import pandas as pd
from great_expectations.core import ExpectationSuiteValidationResult, ExpectationValidationResult
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)

from expectations.results import ExpectationResult
from expectations.suites import Suite
from safro.errors import QualityError

_RESULT_FORMAT = {"result_format": "BASIC", "partial_unexpected_count": 0}  # no row values
_ERROR_CLASS = re.compile(r"\[[A-Z]+_[A-Z_.]+\]|\b[A-Z]\w+(?:Error|Exception)(?=:)")


class QualityGate:
    """Collects the results of several suites."""

    def __init__(self) -> None:
        logging.getLogger("great_expectations").setLevel(logging.CRITICAL)  # it logs row values
        config = DataContextConfig(
            store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
            analytics_enabled=False,
            progress_bars=ProgressBarsConfig(globally=False),
        )
        self._context = gx.get_context(project_config=config, mode="ephemeral")
        self.validations: dict[str, ExpectationSuiteValidationResult] = {}
        self.results: list[ExpectationResult] = []

    def run_suite(self, suite: Suite) -> None:
        """Validate the suite's batch, and add to `validations` and `results`."""
        sources = self._context.data_sources
        if isinstance(suite.batch, pd.DataFrame):
            source: Any = sources.add_pandas(suite.name)
        else:
            source = sources.add_spark(suite.name, persist=False)
        asset = source.add_dataframe_asset(suite.name)
        batch = asset.add_batch_definition_whole_dataframe("all").get_batch(
            {"dataframe": suite.batch}
        )
        expectations = [
            expectation.copy(update={"meta": {"name": name}})
            for name, expectation in suite.expectations.items()
        ]
        validation = batch.validate(
            gx.ExpectationSuite(suite.name, expectations=expectations), result_format=_RESULT_FORMAT
        )
        for result in validation.results:
            error = _find_error_class(result)
            _remove_row_values(result)
            self.results.append(_convert_result(suite.table, result, error))
        self.validations[suite.name] = validation

    def require_success(self, consequence: str) -> None:
        """Raise QualityError, with `consequence` and each failed expectation, if any failed."""
        if failures := [result for result in self.results if not result.success]:
            lines = "".join(f"\n  {failure}" for failure in failures)
            raise QualityError(f"Validation failed. {consequence}{lines}")


def _find_error_class(result: ExpectationValidationResult) -> str | None:
    """Return Spark's error class or the exception's type. The message itself may quote a row."""
    details = str(result.exception_info)
    if not re.search(r"raised_exception\W+True", details):
        return None
    classes = _ERROR_CLASS.findall(details.replace("\\n", "\n"))
    return next((name for name in classes if name.startswith("[")), min(classes, default="error"))


def _remove_row_values(result: ExpectationValidationResult) -> None:
    """Keep only numbers: a custom expectation may observe queries, and an error may quote one."""
    result.result = {
        name: value for name, value in result.result.items() if isinstance(value, int | float)
    }
    result.exception_info = {"raised_exception": False}


def _convert_result(
    table: str, result: ExpectationValidationResult, error: str | None
) -> ExpectationResult:
    config = result.expectation_config
    assert config is not None and config.meta is not None
    min_value, max_value = (
        bound if isinstance(bound, int | float) and "observed_value" in result.result else None
        for bound in map(config.kwargs.get, ("min_value", "max_value"))
    )
    return ExpectationResult(
        table=table,
        name=config.meta["name"],
        type=config.type,
        success=bool(result.success),
        observed=result.result.get("observed_value", result.result.get("unexpected_count")),
        min_value=min_value,
        max_value=max_value,
        error=error,
    )
