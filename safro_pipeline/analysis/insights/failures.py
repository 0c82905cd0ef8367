"""Ranking queries by their excess failures, and testing for regressions.

The arguments are the tables of `FailureSums`. Each variance is clustered by user, and is at least
the binomial one: a few users who all fail have no variance among them.
"""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import stats

from safro.statistics.estimate import divide_or_zero
from safro.statistics.intervals import Interval
from safro_pipeline.analysis.insights.result import (
    FALSE_DISCOVERY_RATE,
    FailingQuery,
    QueryRewrite,
    Regression,
)

_MAX_LISTED = 100
_MAX_REWRITES = 5
_MIN_RELATIVE_RISE = 0.05  # in a large log, any two weeks differ significantly


def rank_failing_queries(queries: pa.Table, rewrites: pa.Table) -> list[FailingQuery]:
    """Return the queries with an excess of 1 or more, by the lower end of its interval."""
    queries = queries.sort_by("query")
    users, weights, failures, excess, squares = _get_columns(
        queries, "users", "weight", "failures", "excess", "excess_squared"
    )
    expected_rates = (failures - excess) / weights
    variances = np.maximum(
        _compute_sum_variance(excess, squares, users),
        weights * expected_rates * (1 - expected_rates),
    )
    margins, q_values = _test_positive(excess, variances, users)
    lows = excess - np.minimum(margins, failures)
    highs = excess + np.minimum(margins, weights - failures)
    rewrites_by_query = defaultdict(list)
    for row in rewrites.sort_by([("satisfied", "descending")]).to_pylist():
        rewrites_by_query[row["previous_query"]].append(row)
    order = np.argsort(-lows, kind="stable")
    order = order[excess[order] >= 1][:_MAX_LISTED]
    return [
        FailingQuery(
            query=row["query"],
            users=row["users"],
            searches=row["earlier_searches"] + row["recent_searches"],
            failure_rate=failures[index] / weights[index],
            expected_rate=expected_rates[index],
            excess_failures=Interval(value=excess[index], low=lows[index], high=highs[index]),
            significant=q_values[index] <= FALSE_DISCOVERY_RATE,
            rewrites=[
                QueryRewrite(**each) for each in rewrites_by_query[row["query"]][:_MAX_REWRITES]
            ],
        )
        for index, row in zip(order, queries.take(order).to_pylist(), strict=True)
    ]


def select_comparable(queries: pa.Table, segments: pa.Table, min_users: int) -> pa.Table:
    """Return the rows of both tables that have `min_users` users in each period."""
    rows = pa.concat_tables([segments, queries.sort_by("query")], promote_options="default")
    return rows.filter(
        (pc.field("earlier_users") >= min_users) & (pc.field("recent_users") >= min_users)
    )


def find_regressions(rows: pa.Table) -> list[Regression]:
    """Return those of `select_comparable`'s `rows` whose failure rate rose significantly."""
    earlier_users, earlier_searches, earlier_failures = _get_columns(
        rows, "earlier_users", "earlier_searches", "earlier_failures"
    )
    users, searches, failures = _get_columns(
        rows, "recent_users", "recent_searches", "recent_failures"
    )
    earlier_rates, rates = earlier_failures / earlier_searches, failures / searches
    pooled_rates = (earlier_failures + failures) / (earlier_searches + searches)
    variances = np.maximum(
        _compute_rate_variance(rows, "recent", earlier_rates)
        + _compute_rate_variance(rows, "earlier", rates),
        pooled_rates * (1 - pooled_rates) * (1 / earlier_searches + 1 / searches),
    )
    rises = rates - earlier_rates
    margins, q_values = _test_positive(rises, variances, np.minimum(users, earlier_users))
    is_worse = (q_values <= FALSE_DISCOVERY_RATE) & (rises >= _MIN_RELATIVE_RISE * earlier_rates)
    order = np.argsort(-rises * searches, kind="stable")
    order = order[is_worse[order]][:_MAX_LISTED]
    return [
        Regression(
            query=row["query"],
            context={} if row["name"] is None else {row["name"]: row["value"]},
            users=row["recent_users"],
            searches=row["recent_searches"],
            earlier_rate=earlier_rates[index],
            recent_rate=rates[index],
            rise=Interval.from_margin(rises[index], margins[index]),
            q_value=q_values[index],
        )
        for index, row in zip(order, rows.take(order).to_pylist(), strict=True)
    ]


def _compute_rate_variance(rows: pa.Table, period: str, null_rates: np.ndarray) -> np.ndarray:
    """Return the variance of the failure rate in `period`, from residuals around `null_rates`.

    Around the period's own rate, a user who made most of its searches would have no residual.
    """
    names = ["users", "searches", "failures"]
    names += ["searches_squared", "failures_squared", "searches_times_failures"]
    users, searches, failures, searches_squared, failures_squared, products = _get_columns(
        rows, *(f"{period}_{name}" for name in names)
    )
    squares = failures_squared - 2 * null_rates * products + null_rates**2 * searches_squared
    return _compute_sum_variance(failures - null_rates * searches, squares, users) / searches**2


def _compute_sum_variance(sums: np.ndarray, squares: np.ndarray, users: np.ndarray) -> np.ndarray:
    """Return the variance of sums of one term per user, given the sums of the terms' squares."""
    return (squares - sums**2 / users) * users / (users - 1)


def _test_positive(
    values: np.ndarray, variances: np.ndarray, users: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the margins of 95% intervals, and Benjamini-Hochberg q-values for `values` > 0."""
    standard_errors = np.sqrt(variances.clip(0))
    p_values = stats.t.sf(divide_or_zero(values, standard_errors), users - 1)
    return stats.t.isf(0.025, users - 1) * standard_errors, stats.false_discovery_control(p_values)


def _get_columns(rows: pa.Table, *names: str) -> list[np.ndarray]:
    return [rows[name].to_numpy().astype(np.float64) for name in names]
