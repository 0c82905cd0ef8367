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
from safro_pipeline.analysis.sequential.results import Assessment
from safro_pipeline.rollout.evidence import RolloutEvidence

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


def create_evidence(state: PromotionState, name: ArmName, through: date) -> RolloutEvidence:
    """Return the evidence on the current arm `name` before any traffic."""
    arm = state.allocation and state.allocation.find_arm(name)
    assert arm
    promoted = state.promoted or PRODUCTION
    model, baseline = (arm.model, promoted) if name == "canary" else (promoted, arm.model)
    return RolloutEvidence(arm=name, salt=arm.salt, model=model, baseline=baseline, through=through)


def add_assessments(
    evidence: RolloutEvidence,
    sums: Sequence[ArmSums],
    periods: AllocationPeriods,
    rules: Mapping[str, GuardrailRule],
) -> RolloutEvidence:
    """Return `evidence` with the comparison of its two arms. `sums` follows ARM_NAMES."""
    default, holdback, canary = sums
    treatment, control = (canary, default) if evidence.arm == "canary" else (default, holdback)
    assessments = assess_arms(treatment, control, periods.days, rules, periods.starts)
    if evidence.arm == "canary" and holdback.current["assigned"].any():
        references = assess_arms(canary, holdback, periods.days, rules, periods.starts)
        for assessment, reference in zip(assessments, references, strict=True):
            _accept_passed_guardrails(assessment, reference)
    arms = {evidence.model: treatment.current, evidence.baseline: control.current}
    return evidence.model_copy(
        update={
            "assessments": assessments,
            "user_counts": {model: int(arm["assigned"][-1].sum()) for model, arm in arms.items()},
            "compliance": min(map(_compute_compliance, arms.values())),
        }
    )


def _accept_passed_guardrails(assessment: Assessment, against_production: Assessment) -> None:
    """Limits refer to the production weights, so a canary may give up the incumbent's surplus."""
    for objective in against_production.list_guardrails("passed"):
        assessment.guardrails[objective] = against_production.guardrails[objective]


def _compute_compliance(columns: Mapping[str, np.ndarray]) -> float:
    """Return the share of an arm's requests that its own model served, 1 if it had none."""
    request_count = columns["requests"].sum()
    return float(columns["compliant"].sum() / request_count) if request_count else 1.0
