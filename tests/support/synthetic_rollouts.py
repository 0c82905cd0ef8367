"""Rollouts of synthetic users through the real analysis and rule, day by day, without Spark."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import lru_cache

import numpy as np

from safro.assignment import Allocation, ArmName
from safro.fusion_settings import FusionSettings
from safro.lake.promotion_state import PromotionState
from safro.statistics.sums import ArmSums
from safro_pipeline.analysis.sequential.assessment import get_guardrail_rules
from safro_pipeline.rollout.analysis import (
    ARM_NAMES,
    AllocationPeriods,
    add_assessments,
    create_evidence,
)
from safro_pipeline.rollout.evidence import RolloutEvidence
from safro_pipeline.rollout.promotion_rule import RETRAINED_MARGIN, prove_guardrails
from safro_pipeline.rollout.state_machine import decide_rollout
from safro_pipeline.rollout.transitions import StateEditor
from safro_pipeline.settings import Settings
from tests.support.populations import OBJECTIVES, Columns, simulate_user_days, sum_groups

USER_COUNT, PRE_PERIOD_DAYS, TEST_DAYS, RUNS_PER_POPULATION = 4000, 14, 60, 50
DAYS = [date(2026, 1, 1) + timedelta(days=index) for index in range(TEST_DAYS)]
SETTINGS = Settings()
RULES = get_guardrail_rules(SETTINGS, OBJECTIVES)


@dataclass(frozen=True)
class ModelEffect:
    """Against the production weights: a gain in the mean label, and shares of feedback lost."""

    gain: float = 0.0
    click_loss: float = 0.0
    revenue_loss: float = 0.0


@dataclass(frozen=True)
class Scenario:
    """The models that are served. A canary beside a promoted model is a retrained one."""

    canary: ModelEffect | None = None
    promoted: ModelEffect | None = None
    day_count: int = TEST_DAYS
    has_feedback: bool = True  # without it, no guardrail can block a promotion


SCENARIOS = {
    "no_gain": Scenario(ModelEffect(), has_feedback=False),
    "revenue_loss": Scenario(ModelEffect(0.05, revenue_loss=0.1)),
    "retrained_no_gain": Scenario(ModelEffect(), ModelEffect(), has_feedback=False),
    "half_revenue_loss": Scenario(ModelEffect(0.05, revenue_loss=0.05)),
    **{f"gain_{gain}": Scenario(ModelEffect(gain)) for gain in (0.01, 0.015, 0.03)},
    "retrained": Scenario(ModelEffect(0.03), ModelEffect(0.03)),
    "canary_click_loss": Scenario(ModelEffect(click_loss=0.2), day_count=7),
    "promoted_no_effect": Scenario(promoted=ModelEffect()),
    "promoted_click_loss": Scenario(promoted=ModelEffect(click_loss=0.2), day_count=7),
}


@lru_cache(maxsize=1)
def simulate_population(seed: int, searches: float) -> tuple[Columns, Columns]:
    """Return the current and prior columns. A day's labels are known a day later, as in a lake."""
    rng = np.random.default_rng(seed)
    columns = simulate_user_days(rng, USER_COUNT, PRE_PERIOD_DAYS + TEST_DAYS, searches)
    current = {name: values[:, PRE_PERIOD_DAYS:] for name, values in columns.items()}
    for name in ("labelled", "satisfaction"):
        current[name] = np.pad(current[name][:, :-1], ((0, 0), (1, 0)))
    assigned = (current["active"].cumsum(axis=1) > 0).astype(float)
    prior = {
        name: assigned * values[:, : PRE_PERIOD_DAYS - 1].sum(axis=1, keepdims=True)
        for name, values in columns.items()
    }
    return current | {"assigned": assigned}, prior | {"assigned": assigned}


def draw_arms(allocation: Allocation) -> np.ndarray:
    """Return each user's index in ARM_NAMES. Seeded random numbers are faster than the hash."""
    indices = np.zeros(USER_COUNT, int)
    for arm in reversed(allocation.arms):
        hashes = np.random.default_rng(list(arm.salt.encode())).random(USER_COUNT)
        indices[hashes < arm.threshold] = ARM_NAMES.index(arm.name)
    return indices


def sum_arms(
    population: tuple[Columns, Columns], periods: AllocationPeriods, scenario: Scenario
) -> list[ArmSums]:
    """Return the sums of each of ARM_NAMES, with the effect of the model that serves it."""
    period_days = map(slice, periods.starts, [*periods.starts[1:], len(periods.days)], strict=True)
    parts = [
        sum_groups(current, prior, arms, len(ARM_NAMES))
        for days, arms in zip(period_days, map(draw_arms, periods.allocations), strict=True)
        for current, prior in [[{n: v[:, days] for n, v in c.items()} for c in population]]
    ]

    def join_periods(columns: Sequence[Columns]) -> Columns:
        return {name: np.vstack([part[name] for part in columns]) for name in columns[0]}

    sums = []
    for arm, effect in enumerate((scenario.promoted, None, scenario.canary)):
        current = join_periods([dict(part[arm].current) for part in parts])
        current["requests"] = current["compliant"] = current["searches"]
        if effect:
            current["satisfaction"] += effect.gain * current["labelled"]
        if effect and scenario.has_feedback:
            current["feedback:click"] *= 1 - effect.click_loss
            current["feedback:revenue"] *= 1 - effect.revenue_loss
        prior = join_periods([dict(part[arm].prior) for part in parts])
        sums.append(ArmSums(current, dict.fromkeys(current, prior["searches"]) | prior))
    return sums


def truncate_evidence(evidence: RolloutEvidence, day: date) -> RolloutEvidence:
    """Return the evidence as it was on `day`. An assessment depends on no later day."""
    update = {
        "assessments": [assessment for assessment in evidence.assessments if assessment.day <= day],
        "through": day,
        "canary": evidence.canary and truncate_evidence(evidence.canary, day),
    }
    return prove_guardrails(evidence.model_copy(update=update))


def run_rollout(seed: int, scenario: Scenario, searches: float = 1.8) -> tuple[str, int]:
    """Return the event that ended the test, or "running", and the number of days until then."""
    population = simulate_population(seed // RUNS_PER_POPULATION, searches)
    rules = RULES if scenario.has_feedback else {}
    if not scenario.has_feedback:
        current, prior = ({n: v for n, v in c.items() if ":" not in n} for c in population)
        population = current, prior
    state, settings = PromotionState(served=[FusionSettings()]), SETTINGS.rollout
    editor = StateEditor(state, DAYS[0] - timedelta(days=1), settings)
    if scenario.promoted:
        editor.promote_model(f"promoted{seed}", "manual", "")
    if scenario.canary:
        editor.start_canary(f"canary{seed}", "", RETRAINED_MARGIN if scenario.promoted else 0)
    days = DAYS[: scenario.day_count]
    allocations: dict[date, Allocation] = {}
    evidence: dict[ArmName, RolloutEvidence] = {}
    for index, day in enumerate(days):
        assert state.allocation
        if allocations.get(day) != state.allocation:
            # Precompute up to a day on which the allocation is likely to change.
            horizons = (settings.ramp_days, settings.max_days) if scenario.canary else ()
            horizon = next((count for count in horizons if count > index), len(days))
            allocations |= dict.fromkeys(days[index:horizon], state.allocation)
            periods = AllocationPeriods.from_days(allocations)
            sums = sum_arms(population, periods, scenario)
            for arm in state.allocation.arms:
                empty = create_evidence(state, arm.name, day, settings.max_days)
                evidence[arm.name] = add_assessments(empty, sums, periods, rules)
        visible = {name: truncate_evidence(arm, day) for name, arm in evidence.items()}
        change_count = len(state.changes)
        state = decide_rollout(StateEditor(state, day, settings), visible)
        events = [change.how for change in state.changes[change_count:]]
        for event in ("auto_rollback", "rollout", "abort", "retire"):
            if event in events:
                return event, index + 1
    return "running", len(days)
