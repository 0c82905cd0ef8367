"""Expectation types for what Great Expectations has none: nested columns, days and column types.

Importing this module registers them. They run on the pandas batches of `expectations.batches`.
"""

from functools import reduce
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from great_expectations.execution_engine import PandasExecutionEngine
from great_expectations.expectations.expectation import BatchExpectation, MulticolumnMapExpectation
from great_expectations.expectations.metrics.map_metric_provider import (
    MulticolumnMapMetricProvider,
    multicolumn_condition_partial,
)

from etl.days import DAY_US

_MAX_ZONE_OFFSET_US = 15 * 3_600_000_000


class ExpectTableColumnTypesToMatch(BatchExpectation):
    """Each of `column_types` exists with that Spark SQL type. Other columns are allowed."""

    column_types: dict[str, str]
    metric_dependencies = ("table.column_types",)
    success_keys = ("column_types",)

    def _validate(self, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        observed = {column["name"]: column["type"] for column in metrics["table.column_types"]}
        wrong = [name for name, kind in self.column_types.items() if observed.get(name) != kind]
        text = ", ".join(f"{n} {observed.get(n, 'is missing')}" for n in wrong or self.column_types)
        return {"success": not wrong, "result": {"observed_value": text}}


class ExpectDayToMatchTimestamp(MulticolumnMapExpectation):
    """For `column_list` [day, timestamp]: the timestamp falls on that day in some time zone."""

    ignore_row_if: Literal["any_value_is_missing"] = "any_value_is_missing"
    map_metric = "multicolumn_values.day_matches_timestamp"


class ExpectOneValuePerCandidate(MulticolumnMapExpectation):
    """For `column_list` [values, ids]: `values`, or each list in that map, is as long as `ids`."""

    ignore_row_if: Literal["never"] = "never"
    map_metric = "multicolumn_values.one_value_per_candidate"


class ExpectPackedArraysToFitCandidates(MulticolumnMapExpectation):
    """The byte lengths of the arrays of `examples` agree with each other and with `candidates`."""

    ignore_row_if: Literal["never"] = "never"
    map_metric = "multicolumn_values.packed_arrays_fit_candidates"


class _DayMatchesTimestamp(MulticolumnMapMetricProvider):
    condition_metric_name = ExpectDayToMatchTimestamp.map_metric

    @multicolumn_condition_partial(engine=PandasExecutionEngine)
    def _pandas(cls, column_list: pd.DataFrame, **kwargs: Any) -> pd.Series:
        days, timestamps = _to_arrow(column_list).columns
        midnight_us = days.cast(pa.date32()).cast(pa.int32()).to_numpy().astype(np.int64) * DAY_US
        from_noon_us = timestamps.cast(pa.int64()).to_numpy() - midnight_us - DAY_US // 2
        return pd.Series(abs(from_noon_us) <= DAY_US // 2 + _MAX_ZONE_OFFSET_US, column_list.index)


class _OneValuePerCandidate(MulticolumnMapMetricProvider):
    condition_metric_name = ExpectOneValuePerCandidate.map_metric

    @multicolumn_condition_partial(engine=PandasExecutionEngine)
    def _pandas(cls, column_list: pd.DataFrame, **kwargs: Any) -> pd.Series:
        values, ids = _to_arrow(column_list).columns
        candidate_counts = pc.list_value_length(ids).fill_null(-1).to_numpy()
        is_valid, start = np.ones(len(column_list), bool), 0
        for chunk in values.chunks:
            if pa.types.is_map(chunk.type):
                offsets = chunk.offsets.to_numpy()
                lists = chunk.items[offsets[0] : offsets[-1]]
                row_indices = start + np.repeat(np.arange(len(chunk)), np.diff(offsets))
            else:
                lists = chunk.drop_null()
                row_indices = start + np.flatnonzero(chunk.is_valid())
            lengths = pc.list_value_length(lists).fill_null(-2).to_numpy()
            is_valid[row_indices[lengths != candidate_counts[row_indices]]] = False
            start += len(chunk)
        return pd.Series(is_valid, column_list.index)


class _PackedArraysFitCandidates(MulticolumnMapMetricProvider):
    condition_metric_name = ExpectPackedArraysToFitCandidates.map_metric

    @multicolumn_condition_partial(engine=PandasExecutionEngine)
    def _pandas(cls, column_list: pd.DataFrame, **kwargs: Any) -> pd.Series:
        candidates, *arrays = _to_arrow(column_list).columns
        positions, scores, feedback, weights, history = map(pc.binary_length, arrays)
        conditions = (
            pc.equal(positions, pc.multiply(candidates, 4)),
            pc.equal(scores, pc.multiply(candidates, weights)),
            pc.equal(feedback, scores),
            pc.greater(history, 0),
        )
        return pd.Series(reduce(pc.and_, conditions).fill_null(False).to_numpy(), column_list.index)


def _to_arrow(columns: pd.DataFrame) -> pa.Table:
    return pa.table({name: pa.array(column) for name, column in columns.items()})
