"""Synthetic A/A tests, the faults that real data adds to them, and their readout without Spark."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import lru_cache

import numpy as np
import pyarrow as pa

from etl.days import to_day_number
from etl.jobs.user_sums.assignments import Assignments
from safro_pipeline.analysis.experiment.readout import compare_with_control
from safro_pipeline.analysis.experiment.result import ArmComparison
from safro_pipeline.analysis.experiment.sample_ratio import check_sample_ratio
from safro_pipeline.analysis.sequential.assessment import get_guardrail_rules
from safro_pipeline.settings import Settings
from tests.support.populations import OBJECTIVES, Columns, simulate_user_days, sum_groups

USER_COUNT, DAY_COUNT, RUNS_PER_POPULATION = 4000, 14, 25
DAYS = [date(2026, 1, 1) + timedelta(days=index) for index in range(DAY_COUNT)]
ARMS = np.array(["control", "new"])


@dataclass
class SyntheticTest:
    """Users' days, their first exposures, and any later rows of (user, is treated, day)."""

    rng: np.random.Generator
    columns: Columns
    is_treated: np.ndarray
    exposure_days: np.ndarray
    treated_share: float = 0.5
    later_rows: list[tuple[int, bool, int]] = field(default_factory=list)

    def assign_users(self, shares: float | np.ndarray) -> None:
        """Draw the arms again, with one share of treated users or one for each user."""
        self.is_treated = self.rng.random(USER_COUNT) < shares
        self.treated_share = float(np.mean(shares))


@lru_cache(maxsize=1)
def _simulate_population(seed: int) -> Columns:
    return simulate_user_days(np.random.default_rng(seed), USER_COUNT, DAY_COUNT)


def create_test(seed: int) -> SyntheticTest:
    """Return an A/A test with an equal split."""
    population = _simulate_population(seed // RUNS_PER_POPULATION)
    rng = np.random.default_rng([seed, 1])
    columns = {name: values.copy() for name, values in population.items()}
    return SyntheticTest(rng, columns, rng.random(USER_COUNT) < 0.5, np.zeros(USER_COUNT, int))


def add_ramp(test: SyntheticTest, first_share: float = 0.1) -> None:
    """Expose users at their first search, so the active ones early. Split evenly from day 2."""
    test.exposure_days = test.columns["active"].argmax(axis=1)
    test.assign_users(np.where(test.exposure_days < 2, first_share, 0.5))


def add_second_devices(test: SyntheticTest, delay_days: int = 3) -> None:
    """Split 90/10, and assign half of the most active third of the users a second time."""
    test.assign_users(0.1)
    activity = test.columns["active"].sum(axis=1)
    is_active = activity > np.quantile(activity, 2 / 3)
    for user in np.flatnonzero(is_active & (test.rng.random(USER_COUNT) < 0.5)):
        test.later_rows.append((user, test.rng.random() < 0.1, delay_days))


def add_exposures_after_end(test: SyntheticTest) -> None:
    """Give the new arm to every third user, and to 500 new users, after the test."""
    users = [*range(0, USER_COUNT, 3), *range(USER_COUNT, USER_COUNT + 500)]
    test.later_rows += [(user, True, DAY_COUNT + 1) for user in users]


def add_huge_order(test: SyntheticTest) -> None:
    """Give one treated user an order as large as the arm's other revenue."""
    revenue = test.columns["feedback:revenue"]
    revenue[test.is_treated.argmax(), 3] += revenue[test.is_treated].sum()


def add_crawlers(test: SyntheticTest, count: int = 2) -> None:
    """Let treated users search 900 times a day, with no feedback."""
    users = np.flatnonzero(test.is_treated)[:count]
    for name, values in test.columns.items():
        values[users] = {"active": 1, "searches": 900, "labelled": 900}.get(name, 0)


SCENARIOS: dict[str, Callable[[SyntheticTest], None]] = {
    "plain": lambda _test: None,
    "ramp": add_ramp,
    "small_ramp": lambda test: add_ramp(test, 0.45),
    "second_devices": add_second_devices,
    "second_devices_untimed": lambda test: add_second_devices(test, 0),
    "after_end": add_exposures_after_end,
    "huge_order": add_huge_order,
    "crawlers": add_crawlers,
}


def read_out_test(test: SyntheticTest, settings: Settings) -> ArmComparison:
    """Return the readout of the new arm on the last day."""
    first_rows = np.c_[np.arange(USER_COUNT), test.is_treated, test.exposure_days]
    users, arms, days = np.r_[first_rows, np.array(test.later_rows, int).reshape(-1, 3)].T
    times = (days + to_day_number(DAYS[0])).astype("datetime64[D]").astype("datetime64[us]")
    rows = pa.table({"user_id": users.astype(str), "arm": ARMS[arms], "exposed_at": times})
    share, experiment = test.treated_share, settings.experiment
    assignments = Assignments.from_rows(
        rows, DAYS[0], DAYS[-1], "UTC", experiment.max_overlap_share, share == 0.5
    )
    groups, sizes = np.full(USER_COUNT, -1), assignments.group_sizes
    groups[assignments.rows["user_id"].cast(pa.int64())] = assignments.rows["group"]
    assigned = (np.arange(DAY_COUNT) >= test.exposure_days[:, None]).astype(float)
    current = test.columns | {"assigned": assigned}
    prior = dict.fromkeys(current, np.zeros_like(assigned))
    sums = sum_groups(current, prior, groups, sizes.size)
    split = {"control": 1 - share, "new": share}
    ratio = check_sample_ratio(assignments.sum_by_arm(sizes), split, experiment.mismatch_p)
    treated, untreated = assignments.merge_cohorts(sums, ("new", "control"))
    rules = get_guardrail_rules(settings, OBJECTIVES)
    return compare_with_control("new", treated, untreated, DAYS, ratio, experiment, rules)
