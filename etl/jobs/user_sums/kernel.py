"""The task kernel that reduces a partition of users to sums by arm, day and bucket."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from etl.arrays import combine_chunks, sort_by_group, to_integers
from etl.days import to_day_number
from etl.jobs.user_sums.sources import hash_users
from etl.labels.baselines import DAYS_PER_USER, compute_user_baselines, select_baselines
from etl.labels.satisfaction import compute_satisfaction
from etl.settings import LabelSettings
from safro.statistics.intervals import BUCKETS
from safro.statistics.metrics import FeedbackMetrics, get_feedback_metrics

LABEL_COLUMNS = (
    *("user_id", "ts", "day", "gap_s", "reformulated", "quick_switch"),
    *("retained", "satisfaction", "automated"),
)
NO_ARM = -1


class UserArms(NamedTuple):
    """The arms of a partition's u users."""

    arms: np.ndarray  # [periods, u] arm index, or NO_ARM
    exposure_us: np.ndarray  # [u] a user's earlier rows do not count
    exposure_days: np.ndarray  # [u] the epoch day from which a user counts as assigned


class UserRows(NamedTuple):
    """A partition's tables, and the distinct ids [u] of all users in any of them."""

    tables: Mapping[str, pa.Table]
    user_ids: pa.Array

    def get_users(self, rows: pa.Table) -> np.ndarray:
        """Return each row's index [n] in `user_ids`."""
        return pc.index_in(rows["user_id"], self.user_ids).to_numpy().astype(np.int64)


@dataclass(frozen=True)
class ComparisonPlan:
    """What to add up. It is sent to every task."""

    start: date  # baselines are frozen on this day, and the pre-period ends before it
    days: Sequence[date]  # the analysed days, ascending
    period_starts: Sequence[int]  # indices in `days`
    arm_count: int
    assign_users: Callable[[UserRows], UserArms]
    labels: LabelSettings
    pre_period_days: int
    models: Sequence[Sequence[str]] = ()  # [periods][arms], to count requests served as assigned


class PartitionSums(NamedTuple):
    """Columns by name, each [arms, days, the partition's buckets]; see ArmSums."""

    buckets: np.ndarray
    current: dict[str, np.ndarray]
    prior: dict[str, np.ndarray]


class _Column(NamedTuple):
    name: str
    users: np.ndarray
    days: np.ndarray
    times_us: np.ndarray
    values: np.ndarray


def index_users(tables: Mapping[str, pa.Table]) -> UserRows:
    """Return `tables` with the distinct values of their `user_id` columns."""
    columns = [combine_chunks(rows["user_id"]) for rows in tables.values()]
    return UserRows(tables, pa.concat_arrays(columns).unique())


def compute_frozen_baselines(plan: ComparisonPlan, rows: UserRows) -> np.ndarray:
    """Return each user's own baseline in seconds [u] on `plan.start`, NaN with too few gaps."""
    if not (labels := rows.tables["labels"]).num_rows:
        return np.full(len(rows.user_ids), np.nan)
    users, times_us = rows.get_users(labels), to_integers(labels["ts"])
    order = sort_by_group(users, times_us)
    user_days = users * DAYS_PER_USER + to_integers(labels["day"])
    targets = np.arange(len(rows.user_ids)) * DAYS_PER_USER + to_day_number(plan.start)
    return compute_user_baselines(user_days[order], times_us[order], targets, plan.labels)


def sum_partition(
    plan: ComparisonPlan, population_baseline_s: float, tables: Mapping[str, pa.Table]
) -> PartitionSums:
    """Return the sums of the users in `tables`, which holds all of their rows.

    `tables` has "labels" (LABEL_COLUMNS), and those of `attribute_requests`.
    """
    rows = index_users(tables)
    assignment = plan.assign_users(rows)
    buckets, user_buckets = np.unique(hash_users(rows.user_ids) % BUCKETS, return_inverse=True)
    days = np.array([to_day_number(day) for day in plan.days])
    day_periods = np.searchsorted(plan.period_starts, np.arange(len(days)), "right") - 1
    shape, user_count = (plan.arm_count, len(days), len(buckets)), len(rows.user_ids)

    def sum_cells(users: np.ndarray, day_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        arms = assignment.arms[day_periods[day_indices], users]
        cells = (arms * len(days) + day_indices) * len(buckets) + user_buckets[users]
        is_assigned = arms != NO_ARM
        totals = np.bincount(cells[is_assigned], values[is_assigned], np.prod(shape))
        return totals.astype(float).reshape(shape)

    def sum_over_assigned_days(user_values: np.ndarray) -> np.ndarray:
        totals, first_indices = np.zeros(shape), np.searchsorted(days, assignment.exposure_days)
        for start, stop in pairwise([*plan.period_starts, len(days)]):
            users = np.flatnonzero(first_indices < stop)
            entries = sum_cells(users, np.maximum(first_indices[users], start), user_values[users])
            totals[:, start:stop] = entries[:, start:stop].cumsum(axis=1)
        return totals

    current = {"assigned": sum_over_assigned_days(np.ones(user_count))}
    prior, start_day = dict(current), to_day_number(plan.start)
    baselines = select_baselines(
        compute_frozen_baselines(plan, rows), population_baseline_s, plan.labels
    )
    for column in _iter_columns(plan, rows, assignment, baselines, days, day_periods):
        is_counted = np.isin(column.days, days)
        is_counted &= column.times_us >= assignment.exposure_us[column.users]
        day_indices = np.searchsorted(days, column.days[is_counted])
        current[column.name] = sum_cells(
            column.users[is_counted], day_indices, column.values[is_counted]
        )
        is_prior = (column.days < start_day) & (column.days >= start_day - plan.pre_period_days)
        user_totals = np.bincount(column.users[is_prior], column.values[is_prior], user_count)
        prior[column.name] = sum_over_assigned_days(user_totals)
    return PartitionSums(buckets, current, prior)


def _iter_columns(
    plan: ComparisonPlan,
    rows: UserRows,
    assignment: UserArms,
    baselines: np.ndarray,
    days: np.ndarray,
    day_periods: np.ndarray,
) -> Iterator[_Column]:
    """Yield every column's value for each row that is not on an automated user-day."""
    labels = rows.tables["labels"]
    automated = labels.filter(labels["automated"])
    automated_keys = rows.get_users(automated) * DAYS_PER_USER + to_integers(automated["day"])
    if (labels := labels.filter(pc.invert(labels["automated"]))).num_rows:
        yield from _iter_label_columns(plan, rows, labels, assignment, baselines, days)

    def create_columns(table: pa.Table, values: Mapping[str, ArrayLike]) -> Iterator[_Column]:
        users, row_days = rows.get_users(table), to_integers(table["day"])
        is_human = ~np.isin(users * DAYS_PER_USER + row_days, automated_keys)
        for name, column in values.items():
            yield _Column(
                name, users, row_days, to_integers(table["ts"]), np.multiply(is_human, column)
            )

    for metrics, table in _split_by_objective(rows.tables["amounts"]):
        yield from create_columns(table, {metrics.per_user.numerator: table["value"].to_numpy()})
    for metrics, table in _split_by_objective(rows.tables["matches"]):
        rate, is_matched = metrics.match_rate, table["matched"].to_numpy()
        values = {rate.numerator: is_matched, metrics.unmatched.numerator: ~is_matched}
        yield from create_columns(table, {**values, rate.denominator: 1})
    if (requests := rows.tables["requests"]).num_rows:
        day_indices = np.searchsorted(days, to_integers(requests["day"]))
        periods = day_periods[np.minimum(day_indices, len(days) - 1)]
        arms = np.maximum(assignment.arms[periods, rows.get_users(requests)], 0)
        expected = pa.array(np.ravel(plan.models)).take(periods * plan.arm_count + arms)
        is_compliant = pc.equal(requests["model"], expected).fill_null(False).to_numpy()
        yield from create_columns(requests, {"requests": 1, "compliant": is_compliant})


def _split_by_objective(rows: pa.Table) -> Iterator[tuple[FeedbackMetrics, pa.Table]]:
    for objective in rows["objective"].unique().to_pylist():
        yield get_feedback_metrics(objective), rows.filter(pc.field("objective") == objective)


def _iter_label_columns(
    plan: ComparisonPlan,
    rows: UserRows,
    labels: pa.Table,
    assignment: UserArms,
    baselines: np.ndarray,
    days: np.ndarray,
) -> Iterator[_Column]:
    users, times_us = rows.get_users(labels), to_integers(labels["ts"])
    order = sort_by_group(users, times_us)
    labels, users, times_us = labels.take(order), users[order], times_us[order]
    row_days, start_day = to_integers(labels["day"]), to_day_number(plan.start)
    reformulated = labels["reformulated"].fill_null(False).to_numpy()
    retained = labels["retained"].cast(pa.float64()).to_numpy().copy()
    # The last labels of the pre-period depend on days of the test, so they are no covariates.
    retained[(row_days < start_day) & (row_days >= start_day - plan.labels.retention_days)] = np.nan
    # A rolling baseline would follow the treatment, and absorb its effect within its window.
    frozen = compute_satisfaction(
        labels["gap_s"].to_numpy(),
        baselines[users],
        reformulated,
        labels["quick_switch"].fill_null(False).to_numpy(),
        retained,
        plan.labels,
    )
    satisfaction = np.where(row_days < start_day, labels["satisfaction"].to_numpy(), frozen)
    is_labelled = ~np.isnan(retained)
    # A user-day is counted at its last search, which is after the exposure if any of them is.
    is_day_end = _mark_run_ends(users * DAYS_PER_USER + row_days)
    is_counted = np.isin(row_days, days) & (times_us >= assignment.exposure_us[users])
    is_user_end = np.zeros(len(users), bool)
    is_user_end[is_counted] = _mark_run_ends(users[is_counted])
    values = {
        "users": is_user_end,
        "active": is_day_end,
        "searches": np.ones(len(users)),
        "reformulated": reformulated,
        "labelled": is_labelled,
        "satisfaction": np.where(is_labelled, satisfaction, 0),
        "could_return": is_day_end & is_labelled,
        "returned": is_day_end & (retained == 1),
    }
    for name, column in values.items():
        yield _Column(name, users, row_days, times_us, column)


def _mark_run_ends(keys: np.ndarray) -> np.ndarray:
    """Return bool [n]: True where the next of the non-negative `keys` differs, and for the last."""
    return np.diff(keys, append=-1) != 0
