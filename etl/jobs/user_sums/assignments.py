"""Who is in which arm since when."""

from dataclasses import dataclass
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import to_integers
from etl.days import to_day_number
from etl.engine.tasks import NamedTables, ShuffleSource
from etl.ingest.zones import compute_day_numbers
from etl.jobs.user_sums.kernel import NO_ARM, UserArms, UserRows
from etl.jobs.user_sums.sources import add_user_key
from safro.errors import InputError

MAX_ARMS = 20
_TABLE_NAME = "assignments"
_USERS_PER_TASK = 500_000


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

    def plan_sources(self) -> list[ShuffleSource]:
        """Return the shuffle sources whose rows `assign_users` reads."""
        offsets = range(0, len(self.rows), _USERS_PER_TASK)
        # `take` copies, where a pickled slice would carry the whole table.
        stops = (min(offset + _USERS_PER_TASK, len(self.rows)) for offset in offsets)
        parts = map(self.rows.take, map(np.arange, offsets, stops, strict=True))
        return [partial(_name_rows, part) for part in parts]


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


def _name_rows(rows: pa.Table) -> NamedTables:
    yield _TABLE_NAME, add_user_key(rows)
