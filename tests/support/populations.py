"""Synthetic user-days, and their sums by arm, for the calibration of readouts and rollouts."""

import numpy as np
from scipy import sparse

from safro.statistics.intervals import BUCKETS
from safro.statistics.metrics import get_feedback_metrics
from safro.statistics.sums import ArmSums

OBJECTIVES = ("click", "order", "revenue")

type Columns = dict[str, np.ndarray]  # each [users, days]


def simulate_user_days(
    rng: np.random.Generator, user_count: int, day_count: int, searches_per_user_day: float = 1.8
) -> Columns:
    """Return users who differ in activity and click rate, with log-normal order values."""
    shape, activity = (user_count, day_count), min(0.45, searches_per_user_day / 2)

    def draw_user_factor(sigma: float) -> np.ndarray:
        return rng.lognormal(-(sigma**2) / 2, sigma, (user_count, 1))

    weekday_factor = 1 + 0.15 * np.sin(2 * np.pi * np.arange(day_count) / 7)
    probability = rng.beta(3 * activity, 3 * (1 - activity), (user_count, 1)) * weekday_factor
    active = rng.random(shape) < probability
    extra_searches = (searches_per_user_day / activity - 1) * draw_user_factor(0.6)
    searches = active * (1 + rng.poisson(extra_searches, shape))
    reformulated = rng.binomial(searches, rng.beta(4, 16, (user_count, 1)))
    returned = active & np.roll(active, -1, axis=1)
    clicks = rng.poisson(0.7 * searches * draw_user_factor(0.4))
    orders = rng.binomial(clicks, 0.15)
    columns = {
        "active": active,
        "searches": searches,
        "labelled": searches,
        "satisfaction": (searches - reformulated) * (0.5 * returned + 0.4 * rng.random(shape)),
        "feedback:click": clicks,
        "feedback:order": orders,
        "feedback:revenue": orders * rng.lognormal(3, 1.2, shape),
    }
    return {name: values.astype(float) for name, values in columns.items()}


def sum_groups(
    current: Columns, prior: Columns, groups: np.ndarray, group_count: int
) -> list[ArmSums]:
    """Return each group's sums. `groups` [users] is negative for a user who is in none."""
    users = np.flatnonzero(groups >= 0)
    cells = groups[users] * BUCKETS + users % BUCKETS
    shape = (group_count * BUCKETS, len(groups))
    membership = sparse.csr_array((np.ones(len(users)), (cells, users)), shape)

    def sum_columns(columns: Columns) -> list[Columns]:
        sums = {n: (membership @ v).reshape(group_count, BUCKETS, -1) for n, v in columns.items()}
        for metrics in (get_feedback_metrics(n) for n in OBJECTIVES if f"feedback:{n}" in sums):
            sums[metrics.per_search.denominator] = sums["searches"]
            sums[metrics.per_user.denominator] = sums["assigned"]
        return [{name: sums[name][group].T for name in sums} for group in range(group_count)]

    return list(map(ArmSums, sum_columns(current), sum_columns(prior), strict=True))
