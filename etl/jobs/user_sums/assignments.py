"""Who is in which arm since when."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import encode_values, mark_run_starts, to_integers
from etl.days import to_day_number
from etl.engine.tasks import Stage
from etl.ingest.zones import compute_day_numbers
from etl.jobs.user_sums.cohorts import compute_cohort_weights, find_cohort_starts
from etl.jobs.user_sums.kernel import NO_ARM, UserArms, UserRows
from etl.jobs.user_sums.sources import UserSource, hash_users
from safro.errors import InputError
from safro.statistics.intervals import BUCKETS
from safro.statistics.sums import ArmSums

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

MAX_ARMS = 20
_TABLE_NAME = "assignments"


@dataclass(frozen=True)
class Assignments:
    """Each user's arm and cohort. A group is one arm of one cohort, numbered cohort by cohort."""

    rows: pa.Table  # user_id, group, exposure_us (-1 if not given), exposure_day
    arms: list[str]  # sorted
    cohort_starts: list[date]
    group_sizes: np.ndarray  # [cohorts, arms]
    overlap_count: int  # of the users who are in several arms

    @classmethod
    def from_rows(
        cls,
        rows: pa.Table,
        start: date,
        end: date,
        timezone: str,
        max_overlap_share: float,
        is_split_equal: bool,
    ) -> Assignments:
        """Keep each user's first exposure in `rows` (user_id, arm, exposed_at) through `end`."""
        times_us = to_integers(rows["exposed_at"])
        days = np.full(len(rows), to_day_number(start))
        days[times_us >= 0] = compute_day_numbers(times_us[times_us >= 0], timezone)
        rows = rows.append_column("exposure_us", pa.array(times_us))
        rows = rows.append_column("exposure_day", pa.array(days)).filter(days <= to_day_number(end))
        arms = rows["arm"].unique().sort()
        if not 2 <= len(arms) <= MAX_ARMS:
            raise InputError(
                f"An experiment needs 2 to {MAX_ARMS} arms; the assignments through {end} have "
                f"{len(arms)}."
            )
        rows = rows.append_column("arm_index", pc.index_in(rows["arm"], arms))
        users, overlap_count = _select_first_exposures(rows, max_overlap_share, is_split_equal)
        days, day_indices = np.unique(users["exposure_day"].to_numpy(), return_inverse=True)
        counts, arm_indices = np.zeros((len(days), len(arms)), int), users["arm_index"].to_numpy()
        np.add.at(counts, (day_indices, arm_indices), 1)
        starts = find_cohort_starts(counts)
        groups = (np.searchsorted(starts, day_indices, "right") - 1) * len(arms) + arm_indices
        users = users.select(["user_id", "exposure_us", "exposure_day"])
        return cls(
            users.append_column("group", pa.array(groups)),
            arms.to_pylist(),
            days[starts].astype("datetime64[D]").tolist(),
            np.add.reduceat(counts, starts),
            overlap_count,
        )

    def sum_by_arm(self, counts: np.ndarray) -> dict[str, int]:
        """Return the totals by arm of `counts`, which is [arms] or [cohorts, arms], or flat."""
        totals = counts.reshape(-1, len(self.arms)).sum(axis=0).astype(int)
        return dict(zip(self.arms, totals.tolist(), strict=True))

    def merge_cohorts(self, sums: Sequence[ArmSums], arms: tuple[str, str]) -> list[ArmSums]:
        """Return the sums of two `arms` from those of every group, weighted to equal cohorts."""
        indices = [self.arms.index(arm) for arm in arms]
        weights = compute_cohort_weights(self.group_sizes[:, indices])
        return [
            ArmSums.from_weighted(sums[index :: len(self.arms)], arm_weights)
            for index, arm_weights in zip(indices, weights.T, strict=True)
        ]

    def to_source(self, spark: SparkSession) -> UserSource:
        """Return the rows that `assign_users` reads."""
        batches = Stage.from_frame(spark.createDataFrame(self.rows)).flat_map(iter)
        schema = self.rows.schema
        stage = batches.map(lambda batch: (_TABLE_NAME, pa.table(batch).cast(schema)))
        return UserSource({_TABLE_NAME: schema}, stage)


def assign_users(rows: UserRows) -> UserArms:
    """Return the groups of a partition's users."""
    groups, exposure_us, exposure_days = np.full((3, len(rows.user_ids)), NO_ARM)
    if (assigned := rows.tables.get(_TABLE_NAME)) is not None:
        users = rows.get_users(assigned)
        groups[users] = assigned["group"].to_numpy()
        exposure_us[users] = assigned["exposure_us"].to_numpy()
        exposure_days[users] = assigned["exposure_day"].to_numpy()
    return UserArms(groups[None], exposure_us, exposure_days)


def _select_first_exposures(
    rows: pa.Table, max_overlap_share: float, is_split_equal: bool
) -> tuple[pa.Table, int]:
    """Return one row per user, and the number of users in several arms.

    Leaving those users out would take more active users from a small arm than from a large one.
    So only a tie in an equal split is left out, and in any other the user's hash picks a row.
    """
    rows = rows.sort_by([(name, "ascending") for name in ("user_id", "exposure_us", "arm_index")])
    users, arms = encode_values(rows["user_id"]), rows["arm_index"].to_numpy()
    firsts = np.flatnonzero(mark_run_starts(users))
    is_overlap = np.minimum.reduceat(arms, firsts) != np.maximum.reduceat(arms, firsts)
    if is_overlap.mean() > max_overlap_share or is_overlap.all():
        raise InputError(
            f"{is_overlap.sum():,} of {len(firsts):,} users are assigned to more than one arm, "
            f"above experiment.max_overlap_share={max_overlap_share}. Give each one arm."
        )
    times = np.cumsum(mark_run_starts(users, rows["exposure_us"].to_numpy()))
    tie_counts = np.bincount(times)[times[firsts]]
    hashes = hash_users(rows["user_id"].take(firsts)) // BUCKETS
    is_left_out = is_split_equal & (arms[firsts] != arms[firsts + tie_counts - 1])
    return rows.take((firsts + hashes % tie_counts)[~is_left_out]), int(is_overlap.sum())
