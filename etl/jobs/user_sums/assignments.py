"""Who is in which arm since when."""

from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import to_integers
from etl.days import to_day_number
from etl.engine.tasks import Stage
from etl.ingest.zones import compute_day_numbers
from etl.jobs.user_sums.kernel import NO_ARM, UserArms, UserRows
from etl.jobs.user_sums.sources import UserSource
from safro.errors import InputError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

MAX_ARMS = 20
_TABLE_NAME = "assignments"


@dataclass(frozen=True)
class Assignments:
    """The users who are in exactly one arm."""

    rows: pa.Table  # user_id, arm_index, exposure_us (-1 if not given)
    arm_sizes: dict[str, int]  # sorted by name; an arm's index is its position here
    overlap_count: int  # of the users who were left out for being in several arms

    @classmethod
    def from_rows(cls, rows: pa.Table, max_overlap_share: float) -> Assignments:
        """Merge each user's rows of (user_id, arm, exposed_at), keeping the first exposure."""
        arms = rows["arm"].unique().sort()
        if not 2 <= len(arms) <= MAX_ARMS:
            raise InputError(
                f"An experiment needs 2 to {MAX_ARMS} arms; the assignments have {len(arms)}."
            )
        users = (
            rows.append_column("index", pc.index_in(rows["arm"], arms))
            .group_by("user_id")
            .aggregate([("index", "min"), ("index", "max"), ("exposed_at", "min")])
        )
        single = users.filter(pc.equal(users["index_min"], users["index_max"]))
        overlap_count = len(users) - len(single)
        if overlap_count > max_overlap_share * len(users):
            raise InputError(
                f"{overlap_count:,} of {len(users):,} users are assigned to more than one arm, "
                f"above experiment.max_overlap_share={max_overlap_share}. Give each one arm."
            )
        columns = {
            "user_id": single["user_id"],
            "arm_index": single["index_min"],
            "exposure_us": to_integers(single["exposed_at_min"]),
        }
        sizes = np.bincount(single["index_min"].to_numpy(), minlength=len(arms)).tolist()
        return cls(
            pa.table(columns), dict(zip(arms.to_pylist(), sizes, strict=True)), overlap_count
        )

    def to_source(self, spark: SparkSession) -> UserSource:
        """Return the rows that `assign_users` reads."""
        batches = Stage.from_frame(spark.createDataFrame(self.rows)).flat_map(iter)
        schema = self.rows.schema
        stage = batches.map(lambda batch: (_TABLE_NAME, pa.table(batch).cast(schema)))
        return UserSource({_TABLE_NAME: schema}, stage)


def assign_users(start: date, timezone: str, rows: UserRows) -> UserArms:
    """Return the arms of a partition's users. One with no exposure time counts from `start`."""
    user_count = len(rows.user_ids)
    arms, exposure_us = np.full(user_count, NO_ARM), np.full(user_count, -1)
    if (assigned := rows.tables.get(_TABLE_NAME)) is not None:
        users = rows.get_users(assigned)
        arms[users] = assigned["arm_index"].to_numpy()
        exposure_us[users] = assigned["exposure_us"].to_numpy()
    exposure_days = np.full(user_count, to_day_number(start))
    is_given = exposure_us >= 0
    exposure_days[is_given] = compute_day_numbers(exposure_us[is_given], timezone)
    return UserArms(arms[None], exposure_us, exposure_days)
