"""The rollout rule: when a canary is ramped, promoted or withdrawn, and a model rolled back.

It is a pure function of the state, the evidence and the lake's newest day.
"""

from collections.abc import Mapping
from dataclasses import replace

from safro.assignment import ArmName
from safro.lake.promotion_state import PromotionState
from safro.statistics.metrics import SATISFACTION
from safro_pipeline.analysis.sequential.descriptions import (
    describe_effect,
    describe_harm,
    describe_match_mismatch,
)
from safro_pipeline.analysis.sequential.results import Assessment
from safro_pipeline.rollout.evidence import RolloutEvidence
from safro_pipeline.rollout.history import get_first_day
from safro_pipeline.rollout.promotion_rule import combine_guardrails, describe_gain
from safro_pipeline.rollout.transitions import StateEditor


def decide_rollout(
    current: StateEditor,
    evidence: Mapping[ArmName, RolloutEvidence],
    is_check_failing: bool = False,
) -> PromotionState:
    """Return the state after `current.state`, which is not modified.

    `evidence` has an entry for each arm of the allocation. If `is_check_failing`, the newest day
    may be corrupt, so a canary is only aborted: never ramped or promoted. Deciding again on the
    same log changes nothing more.
    """
    state = current.state
    copies = {"served": list(state.served), "changes": list(state.changes)}
    editor = replace(current, state=state.model_copy(update=copies))
    holdback = evidence.get("holdback")
    if holdback and holdback.assessments and (harm := _find_harm(holdback.assessments[-1])):
        editor.roll_back_model("auto_rollback", f"under {state.promoted}, {harm}")
        return editor.state
    if "canary" in evidence:
        production = holdback and holdback.canary
        production = production if production and production.assessments else None
        _decide_canary(editor, evidence["canary"], production, is_check_failing)
    _maintain_holdback(editor)
    return editor.state


def _maintain_holdback(editor: StateEditor) -> None:
    """A canary that is being tested needs the holdback's evidence, so the next draw waits."""
    state = editor.state
    if not state.allocation and editor.get_holdback_share():
        editor.renew_holdback("the promoted model had no holdback")
    elif not editor.find_arm("holdback") or state.canary not in (None, state.awaiting_approval):
        return
    elif (day_count := _count_days(editor, "holdback")) >= editor.settings.holdback_days:
        editor.renew_holdback(f"no harm was shown in {day_count} days")


def _decide_canary(
    editor: StateEditor,
    evidence: RolloutEvidence,
    production: RolloutEvidence | None,
    is_check_failing: bool,
) -> None:
    """`evidence` is against the promoted model, and `production` against the holdback."""
    state, settings = editor.state, editor.settings
    elapsed_days, evidence_days = _count_days(editor, "canary"), len(evidence.assessments)
    if not evidence.assessments:
        if elapsed_days >= settings.idle_days:
            editor.end_canary("retire", f"it served no logged request in {elapsed_days} days")
        return
    if production and (harm := _find_harm(production.assessments[-1])):
        editor.end_canary("abort", f"against the production weights, {harm}")
        return
    latest = combine_guardrails(evidence, production)
    if harm := _find_harm(latest):
        editor.end_canary("abort", harm)
        return
    if is_check_failing:
        return
    flaw = describe_match_mismatch(latest)
    if evidence.compliance < settings.min_compliance:
        flaw = f"only {evidence.compliance:.0%} of requests were served as assigned"
    if flaw:
        if evidence_days >= settings.min_days or elapsed_days >= settings.max_days:
            editor.end_canary("retire", flaw)
        return

    gain = latest.metrics.get(SATISFACTION.name)
    summary = describe_effect(SATISFACTION.name, gain) if gain else "it had too few users"
    is_futile = gain and gain.difference.value <= -state.canary_margin
    proof = describe_gain(evidence, production, state.canary_margin)
    unproved = latest.list_guardrails("unproved", "suspect")
    if proof and not unproved and evidence_days >= settings.min_days:
        if settings.approval == "manual" or state.canary_needs_approval:
            state.awaiting_approval = evidence.model
        else:
            editor.promote_model(evidence.model, "rollout", f"{proof}, within the guardrails")
    elif state.awaiting_approval == evidence.model:
        return  # it was proved at an earlier look, and only harm withdraws it
    elif elapsed_days >= settings.max_days * (2 if proof else 0.5 if is_futile else 1):
        blocker = f"{', '.join(unproved)} stayed unproved" if proof else summary
        editor.end_canary("retire", f"after {elapsed_days} days, {blocker}")
    elif evidence_days >= settings.ramp_days and _is_safe_to_ramp(latest):
        editor.ramp_canary(f"no sign of harm in {evidence_days} days")


def _find_harm(assessment: Assessment) -> str | None:
    """Return the evidence of harm, or None. Low compliance only dilutes it, so it still counts."""
    gain = assessment.metrics.get(SATISFACTION.name)
    if gain and gain.difference.high < 0:
        return describe_effect(SATISFACTION.name, gain)
    return describe_harm(assessment)


def _is_safe_to_ramp(assessment: Assessment) -> bool:
    """Return False if a single look, which needs less evidence than an abort, shows a loss."""
    gain = assessment.metrics.get(SATISFACTION.name)
    is_worse = bool(gain and gain.fixed_horizon and gain.fixed_horizon.high < 0)
    return not is_worse and not assessment.list_guardrails("suspect")


def _count_days(editor: StateEditor, name: ArmName) -> int:
    """Return how many days of the log have passed since the arm's users were drawn."""
    return (editor.through - get_first_day(editor.state, name)).days + 1
