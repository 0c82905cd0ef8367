"""From the sums of a rollout's arms to its evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import groupby

import numpy as np

from safro.assignment import PRODUCTION, Allocation, ArmName, hash_user
from safro.lake.promotion_state import PromotionState
from safro.statistics.guardrails import GuardrailRule
from safro.statistics.sums import ArmSums
from safro_pipeline.analysis.sequential.assessment import assess_arms
from safro_pipeline.rollout.evidence import RolloutEvidence
from safro_pipeline.rollout.history import get_first_day
from safro_pipeline.rollout.promotion_rule import list_look_days, prove_guardrails

ARM_NAMES = ("default", "holdback", "canary")  # an arm's index in the sums


@dataclass(frozen=True)
class AllocationPeriods:
    """The analysed days, as runs of days that share an allocation."""

    days: list[date]
    starts: list[int]  # the index in `days` of each period's first day
    allocations: list[Allocation]  # of each period

    @classmethod
    def from_days(cls, allocation_by_day: Mapping[date, Allocation]) -> AllocationPeriods:
        """Return the periods of the days that `select_arm_days` gives."""
        starts, allocations = [], []
        for allocation, run in groupby(enumerate(allocation_by_day.values()), lambda pair: pair[1]):
            starts.append(next(run)[0])
            allocations.append(allocation)
        return cls(list(allocation_by_day), starts, allocations)

    def assign_arms(self, user_ids: Sequence[str]) -> np.ndarray:
        """Return the index in ARM_NAMES [periods, users], as `Allocation.assign_model` assigns."""
        salts = {arm.salt for allocation in self.allocations for arm in allocation.arms}
        hashes = {salt: np.array([hash_user(salt, user) for user in user_ids]) for salt in salts}
        indices = np.zeros((len(self.allocations), len(user_ids)), np.int64)
        for period_indices, allocation in zip(indices, self.allocations, strict=True):
            for arm in reversed(allocation.arms):  # the first matching arm wins
                period_indices[hashes[arm.salt] < arm.threshold] = ARM_NAMES.index(arm.name)
        return indices

    def list_models(self) -> list[list[str]]:
        """Return the model of each of ARM_NAMES in each period, "" for an absent arm."""
        models: list[dict[str, str]] = [
            {"default": allocation.default_model} | {arm.name: arm.model for arm in allocation.arms}
            for allocation in self.allocations
        ]
        return [[by_arm.get(name, "") for name in ARM_NAMES] for by_arm in models]


def create_evidence(
    state: PromotionState, name: ArmName, through: date, max_days: int
) -> RolloutEvidence:
    """Return the evidence on the current arm `name` before any traffic."""
    arm = state.allocation and state.allocation.find_arm(name)
    assert arm
    promoted = state.promoted or PRODUCTION
    model, baseline = (arm.model, promoted) if name == "canary" else (promoted, arm.model)
    evidence = RolloutEvidence(
        arm=name, salt=arm.salt, model=model, baseline=baseline, through=through
    )
    if name == "canary":
        evidence.look_days = list_look_days(get_first_day(state, name), max_days)
    elif state.canary:
        evidence.canary = evidence.model_copy(update={"arm": "canary", "model": state.canary})
    return evidence


def add_assessments(
    evidence: RolloutEvidence,
    sums: Sequence[ArmSums],
    periods: AllocationPeriods,
    rules: Mapping[str, GuardrailRule],
) -> RolloutEvidence:
    """Return `evidence` with the comparison of its two models. `sums` follows ARM_NAMES.

    Every day that served both counts, so a promoted model keeps the days on which it was the
    canary, and has none of another model's.
    """
    if evidence.canary:
        canary = add_assessments(evidence.canary, sums, periods, rules)
        evidence = evidence.model_copy(update={"canary": canary})
    models = np.repeat(periods.list_models(), np.diff([*periods.starts, len(periods.days)]), axis=0)
    is_served = [models == name for name in (evidence.model, evidence.baseline)]  # [days, arms]
    if not (indices := np.flatnonzero(np.any(is_served, axis=2).all(axis=0)).tolist()):
        return evidence
    treatment, control = (
        ArmSums.from_weighted(sums, mask.T[:, :, None]).select_days(indices) for mask in is_served
    )
    days = [periods.days[index] for index in indices]
    starts = [position for position, index in enumerate(indices) if index in periods.starts]
    arms = {evidence.model: treatment.current, evidence.baseline: control.current}
    update = {
        "assessments": assess_arms(treatment, control, days, rules, starts),
        "user_counts": {model: int(arm["assigned"][-1].sum()) for model, arm in arms.items()},
        "compliance": min(map(_compute_compliance, arms.values())),
    }
    return prove_guardrails(evidence.model_copy(update=update))


def _compute_compliance(columns: Mapping[str, np.ndarray]) -> float:
    """Return the share of an arm's requests that its own model served, 1 if it had none."""
    request_count = columns["requests"].sum()
    return float(columns["compliant"].sum() / request_count) if request_count else 1.0
