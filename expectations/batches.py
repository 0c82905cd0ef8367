"""Running one suite over many batches of rows, which different processes may hold.

Great Expectations computes each expectation's metrics on every batch with its pandas engine. The
metrics are sums and maxima, so they merge exactly, and each expectation gives its verdict on the
merged ones. The values of unexpected rows are never collected.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from great_expectations import ExpectationSuite
from great_expectations.core import ExpectationValidationResult
from great_expectations.execution_engine import PandasExecutionEngine
from great_expectations.execution_engine.pandas_batch_data import PandasBatchData
from great_expectations.expectations.expectation import Expectation
from great_expectations.validator.metric_configuration import (
    MetricConfiguration,
    MetricConfigurationID,
)
from great_expectations.validator.metrics_calculator import MetricsCalculator

from expectations.settings import list_columns

type Metrics = dict[MetricConfigurationID, Any]
type Columns = tuple[str, ...]

_COLUMN_TYPES, _UNEXPECTED_VALUES = "table.column_types", ".unexpected_values"


class BatchValidator:
    """Validates the union of several batches against `suite`. It can be passed to a Spark task."""

    def __init__(
        self, suite: ExpectationSuite, is_selected: Callable[[Columns], bool] = lambda _: True
    ) -> None:
        """`is_selected` chooses expectations by the columns that they read."""
        self.suite = suite
        self._dependencies: list[tuple[Expectation, Columns, list[MetricConfiguration]]] = []
        # The engine copies its frame for every filter, so each gets only the columns that it reads.
        self._groups: dict[Columns, list[MetricConfiguration]] = defaultdict(list)
        for expectation in suite.expectations:
            if not is_selected(columns := tuple(list_columns(expectation.dict()))):
                continue
            metrics = expectation.get_validation_dependencies().get_metric_configurations()
            self._dependencies.append((expectation, columns, metrics))
            self._groups[columns] += [
                metric
                for metric in metrics
                if not metric.metric_name.endswith((_UNEXPECTED_VALUES, _COLUMN_TYPES))
            ]
        self.columns = sorted({name for names in self._groups for name in names})

    def compute_metrics(self, rows: pa.Table) -> Metrics:
        """Return the metrics of one batch. Duplicate keys are found only within a batch."""
        if not len(rows):
            return {}
        series = {name: _to_series(rows[name]) for name in self.columns}
        metrics = {}
        for columns, configurations in self._groups.items():
            frame = pd.DataFrame(
                {name: series[name] for name in columns}, pd.RangeIndex(len(rows)), copy=False
            )
            engine = PandasExecutionEngine()
            engine.load_batch_data("rows", PandasBatchData(engine, frame))
            resolved, _ = MetricsCalculator(engine).compute_metrics(
                configurations, {"catch_exceptions": False}
            )
            for metric in configurations:
                value = resolved[metric.id]  # Data Docs cannot format a NumPy scalar
                metrics[metric.id] = value.item() if isinstance(value, np.generic) else value
        return metrics

    def evaluate_metrics(
        self, batches: Iterable[Metrics], column_types: Mapping[str, str]
    ) -> list[ExpectationValidationResult]:
        """Return the results for the union of `batches`. With no rows, those about the table only.

        `column_types` are the stored Spark SQL types, which a pandas frame does not preserve.
        """
        batches = [batch for batch in batches if batch]

        def merge_metric(metric: MetricConfiguration) -> Any:
            if metric.metric_name == _COLUMN_TYPES:
                return [{"name": name, "type": kind} for name, kind in column_types.items()]
            if metric.metric_name.endswith(_UNEXPECTED_VALUES):
                return []
            values = (batch[metric.id] for batch in batches)
            if metric.metric_name == "column.max":
                return max(filter(pd.notna, values), default=None)
            return sum(values)

        return [
            expectation.metrics_validate({metric.id: merge_metric(metric) for metric in metrics})
            for expectation, columns, metrics in self._dependencies
            if batches or not columns
        ]


def _to_series(column: pa.ChunkedArray) -> pd.Series:
    """Return `column` in a type on which the engine is vectorised, without losing information."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.string())  # a row condition cannot hold a date
    elif pa.types.is_int32(column.type):
        return column.cast(pa.int64()).to_pandas()
    elif pa.types.is_floating(column.type) and not pc.any(pc.is_nan(column)).as_py():
        return column.cast(pa.float64()).to_pandas()  # NumPy cannot tell NaN from null
    return pd.Series(pd.arrays.ArrowExtensionArray(column), copy=False)
