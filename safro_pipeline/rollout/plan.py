"""The plan by which Spark tasks add up the arms of a rollout."""

from functools import partial

import numpy as np

from etl.arrays import to_integers
from etl.days import to_day_number
from etl.jobs.user_sums.kernel import (
    ComparisonPlan,
    UserArms,
    UserRows,
)
from etl.settings import LabelSettings
from safro.assignment import ArmName
from safro.lake.promotion_state import PromotionState
from safro_pipeline.rollout.analysis import ARM_NAMES, AllocationPeriods
from safro_pipeline.rollout.history import get_first_day

_PRE_PERIOD_DAYS = 28


def plan_comparison(
    state: PromotionState, name: ArmName, periods: AllocationPeriods, labels: LabelSettings
) -> ComparisonPlan:
    """Return the plan for the test of the current arm `name` over `periods`."""
    start = get_first_day(state, name)
    return ComparisonPlan(
        start=start,
        days=periods.days,
        period_starts=periods.starts,
        arm_count=len(ARM_NAMES),
        assign_users=partial(_assign_users, periods, to_day_number(start)),
        labels=labels,
        pre_period_days=_PRE_PERIOD_DAYS,
        models=periods.list_models(),
    )


def _assign_users(periods: AllocationPeriods, start_day: int, rows: UserRows) -> UserArms:
    """Assign by the hash, whatever was served, and count a user from their first search on.

    No model can have influenced that first search, so the arms' populations stay comparable.
    """
    user_count = len(rows.user_ids)
    exposure_days = np.full(user_count, np.iinfo(np.int64).max)
    if (labels := rows.tables.get("labels")) is not None:
        days = to_integers(labels["day"])
        is_in_test = days >= start_day
        np.minimum.at(exposure_days, rows.get_users(labels)[is_in_test], days[is_in_test])
    arms = periods.assign_arms(rows.user_ids.to_pylist())
    return UserArms(arms, np.zeros(user_count, np.int64), exposure_days)
