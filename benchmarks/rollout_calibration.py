"""Error rates and power of the real analysis and rollout rule, with daily looks.

python -m benchmarks.rollout_calibration errors [--runs 1000] [--searches 1.8]
python -m benchmarks.rollout_calibration power [--runs 200] [--lake LAKE] GAIN...

Every run draws a new assignment over one of several synthetic populations, or over the users of
LAKE. The treatment is then applied to the sums of the arm that gets the new model.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta

import click
import numpy as np
from scipy import sparse

from etl.schemas import LABELS
from etl.tables.data_files import read_data_files
from etl.tables.lake import Lake
from etl.tables.snapshot import LakeSnapshot
from safro.assignment import ArmName
from safro.fusion_settings import FusionSettings
from safro.lake.promotion_state import PromotionState
from safro.statistics.intervals import BUCKETS
from safro.statistics.sums import ArmSums
from safro_pipeline.analysis.sequential.assessment import get_guardrail_rules
from safro_pipeline.rollout.analysis import (
    ARM_NAMES,
    AllocationPeriods,
    add_assessments,
    create_evidence,
)
from safro_pipeline.rollout.settings import RolloutSettings
from safro_pipeline.rollout.state_machine import decide_rollout
from safro_pipeline.rollout.transitions import StateEditor
from safro_pipeline.settings import Settings

USER_COUNT, PRE_PERIOD_DAYS, TEST_DAYS = 4000, 14, 60
RUNS_PER_POPULATION = 50
START = date(2026, 1, 1)
LABEL_COLUMNS = ("labelled", "satisfaction", "could_return", "returned")

type Columns = dict[str, np.ndarray]  # each [users, days]


@dataclass(frozen=True)
class Treatment:
    """What the new model does: a gain in the mean label, and the share of feedback that stays."""

    gain: float = 0.0
    click_share: float = 1.0
    revenue_share: float = 1.0
    reformulation_share: float = 1.0


@dataclass(frozen=True)
class Population:
    """Users' sums under the production weights, as [users, days] by column."""

    current: Columns
    prior: Columns

    @classmethod
    def from_columns(cls, columns: Columns) -> Population:
        """Split off the pre-period. A day's labels become known a day later, as in a lake."""
        columns |= {name: np.roll(columns[name], 1, axis=1) for name in LABEL_COLUMNS}
        current = {name: sums[:, PRE_PERIOD_DAYS:].astype(float) for name, sums in columns.items()}
        for name in LABEL_COLUMNS:
            current[name][:, 0] = 0
        assigned = (current["active"].cumsum(axis=1) > 0).astype(float)
        prior = {
            name: assigned * sums[:, 1:PRE_PERIOD_DAYS].sum(axis=1, keepdims=True)
            for name, sums in columns.items()
        }
        shared = {"assigned": assigned, "assigned_known": assigned}
        return cls(current | shared, prior | shared)


def simulate_population(seed: int, searches_per_user_day: float) -> Population:
    """Return users who differ in activity and click rate, with log-normal order values."""
    rng, shape = np.random.default_rng(seed), (USER_COUNT, PRE_PERIOD_DAYS + TEST_DAYS)
    activity = min(0.45, searches_per_user_day / 2)

    def draw_user_factor(sigma: float) -> np.ndarray:
        return rng.lognormal(-(sigma**2) / 2, sigma, (USER_COUNT, 1))

    weekday_factor = 1 + 0.15 * np.sin(2 * np.pi * np.arange(shape[1]) / 7)
    probability = rng.beta(3 * activity, 3 * (1 - activity), (USER_COUNT, 1)) * weekday_factor
    active = rng.random(shape) < probability
    extra_searches = (searches_per_user_day / activity - 1) * draw_user_factor(0.6)
    searches = active * (1 + rng.poisson(extra_searches, shape))
    reformulated = rng.binomial(searches, rng.beta(4, 16, (USER_COUNT, 1)))
    returned = active & np.roll(active, -1, axis=1)
    clicks = rng.poisson(0.7 * searches * draw_user_factor(0.4))
    orders = rng.binomial(clicks, 0.15)
    return Population.from_columns(
        {
            "active": active,
            "searches": searches,
            "reformulated": reformulated,
            "labelled": searches,
            "satisfaction": (searches - reformulated) * (0.5 * returned + 0.4 * rng.random(shape)),
            "could_return": active,
            "returned": returned,
            "feedback:click": clicks,
            "feedback:order": orders,
            "feedback:revenue": orders * rng.lognormal(3, 1.2, shape),
        }
    )


def read_population(location: str) -> Population:
    """Return the users of a lake with their stored labels, and no feedback."""
    manifest = Lake(location).read_manifest()
    files = LakeSnapshot(Lake(location).location, manifest.tables).list_files(LABELS)
    names = ["user_id", "day", "reformulated", "retained", "satisfaction"]
    labels = read_data_files(LABELS, files, names).to_pandas().dropna()
    days = labels.astype({"retained": float}).groupby(["user_id", "day"])
    sums = days.agg(
        searches=("retained", "size"),
        reformulated=("reformulated", "sum"),
        satisfaction=("satisfaction", "sum"),
        returned=("retained", "max"),
    ).unstack(fill_value=0)
    columns = {name: sums[name].to_numpy() for name in sums.columns.levels[0]}
    active = columns["searches"] > 0
    return Population.from_columns(
        columns | {"active": active, "could_return": active, "labelled": columns["searches"]}
    )


def sum_arms(
    population: Population, periods: AllocationPeriods, treated_arm: str, treatment: Treatment
) -> list[ArmSums]:
    """Return the sums of each of ARM_NAMES, with `treatment` applied to `treated_arm`."""
    user_count = len(population.current["assigned"])
    users = np.arange(user_count)
    cells = periods.assign_arms([f"user{user}" for user in users]) * BUCKETS + users % BUCKETS
    shape = (len(ARM_NAMES) * BUCKETS, user_count)
    matrices = [sparse.csr_array((np.ones(user_count), (row, users)), shape) for row in cells]
    ends = [*periods.starts[1:], len(periods.days)]

    def sum_column(values: np.ndarray) -> np.ndarray:
        parts = zip(matrices, periods.starts, ends, strict=True)
        totals = np.hstack([matrix @ values[:, start:end] for matrix, start, end in parts])
        return totals.reshape(len(ARM_NAMES), BUCKETS, -1).transpose(0, 2, 1).copy()

    current = {name: sum_column(values) for name, values in population.current.items()}
    prior = {name: sum_column(values) for name, values in population.prior.items()}
    current["requests"] = current["compliant"] = current["searches"]
    treated = ARM_NAMES.index(treated_arm)
    current["satisfaction"][treated] += treatment.gain * current["labelled"][treated]
    if treatment.click_share != 1:
        clicks = current["feedback:click"][treated].astype(int)
        rng = np.random.default_rng(clicks.sum())
        current["feedback:click"][treated] = rng.binomial(clicks, treatment.click_share)
    if treatment.revenue_share != 1:
        current["feedback:revenue"][treated] *= treatment.revenue_share
    current["reformulated"][treated] *= treatment.reformulation_share
    return [
        ArmSums({n: sums[arm] for n, sums in current.items()}, {n: prior[n][arm] for n in prior})
        for arm in range(len(ARM_NAMES))
    ]


def run_rollout(
    population: Population, run_id: str, arm: ArmName, treatment: Treatment, day_count: int
) -> str:
    """Return the event that ended the test within `day_count` daily looks, or "running"."""
    settings, state = RolloutSettings(), PromotionState(served=[FusionSettings()])
    editor = StateEditor(state, START - timedelta(days=1), settings)
    if arm == "canary":
        editor.start_canary(run_id, "")
    else:
        editor.promote_model(run_id, "manual", "")
    day_count = min(day_count, population.current["assigned"].shape[1])
    days = [START + timedelta(days=index) for index in range(day_count)]
    allocations, evidence = {}, None
    for index, day in enumerate(days):
        assert state.allocation
        if evidence is None or allocations.get(day) != state.allocation:
            # An assessment depends only on days up to its own, so later ones can be precomputed.
            horizon = day_count if arm == "holdback" else 28 * (index // 28 + 1) if index else 4
            allocations |= dict.fromkeys(days[index:horizon], state.allocation)
            periods = AllocationPeriods.from_days(allocations)
            treated_arm = "canary" if arm == "canary" else "default"
            sums = sum_arms(population, periods, treated_arm, treatment)
            empty = create_evidence(state, arm, day)
            evidence = add_assessments(
                empty, sums, periods, get_guardrail_rules(Settings(), sums[0].objectives)
            )
        visible = evidence.model_copy(update={"assessments": evidence.assessments[: index + 1]})
        state = decide_rollout(StateEditor(state, day, settings), {arm: visible})
        if state.changes[-1].how in ("rollout", "abort", "retire", "auto_rollback"):
            return state.changes[-1].how
    return "running"


def iter_populations(run_count: int, searches: float) -> Iterator[Population]:
    """Yield the population of each run."""
    for seed, first_run in enumerate(range(0, run_count, RUNS_PER_POPULATION)):
        population = simulate_population(seed, searches)
        yield from [population] * min(RUNS_PER_POPULATION, run_count - first_run)


def print_outcomes(title: str, outcomes: Counter[str]) -> None:
    """Print the share of runs that ended in each way."""
    shares = (f"{name} {count / outcomes.total():.1%}" for name, count in sorted(outcomes.items()))
    print(f"{title}, {outcomes.total()} runs: {', '.join(shares)}", flush=True)


@click.group()
def main() -> None:
    """Measure the rollout rule on synthetic user-days."""


@main.command()
@click.option("--runs", default=1000)
@click.option("--searches", default=1.8, help="Per user and day.")
def errors(runs: int, searches: float) -> None:
    """Measure false promotions and rollbacks, and how often harm is withdrawn."""
    scenarios: list[tuple[str, ArmName, Treatment, int]] = [
        ("canary with no effect, 60 days", "canary", Treatment(), 60),
        ("the same, but 20% fewer reformulations", "canary", Treatment(0, 1, 1, 0.8), 60),
        ("promoted model with no effect, 60 days", "holdback", Treatment(), 60),
        ("canary that loses 20% of clicks, 7 days", "canary", Treatment(click_share=0.8), 7),
        ("promoted model that loses 20% of clicks, 7 days", "holdback", Treatment(0, 0.8), 7),
    ]
    outcomes = {title: Counter[str]() for title, *_ in scenarios}
    for run, population in enumerate(iter_populations(runs, searches)):
        for title, *scenario in scenarios:
            outcomes[title][run_rollout(population, f"run{run}", *scenario)] += 1
    for title, counts in outcomes.items():
        print_outcomes(title, counts)


@main.command()
@click.argument("gains", type=float, nargs=-1, required=True)
@click.option("--runs", default=200)
@click.option("--searches", default=1.8, help="Per user and day.")
@click.option("--revenue-loss", default=0.0, help="The share of revenue that the canary loses.")
@click.option("--lake", help="Take users and labels from this lake.")
def power(
    gains: tuple[float, ...], runs: int, searches: float, revenue_loss: float, lake: str | None
) -> None:
    """Measure how often a canary with each of GAINS in the mean label is promoted."""
    populations = [read_population(lake)] * runs if lake else iter_populations(runs, searches)
    outcomes = {gain: Counter[str]() for gain in gains}
    for run, population in enumerate(populations):
        for gain, counts in outcomes.items():
            treatment = Treatment(gain, revenue_share=1 - revenue_loss)
            counts[run_rollout(population, f"run{run}", "canary", treatment, TEST_DAYS)] += 1
    for gain, counts in outcomes.items():
        print_outcomes(f"gain {gain}", counts)


if __name__ == "__main__":
    main()
