"""The rollout rule: when a canary is ramped, promoted or withdrawn, and a model rolled back.

It is a pure function of the state, the evidence and the lake's newest day.
"""

from collections.abc import Mapping
from dataclasses import replace

from safro.assignment import ArmName
from safro.lake.promotion_state import PromotionState
from safro.statistics.metrics import SATISFACTION
from safro_pipeline.analysis.sequential.descriptions import describe_effect, describe_harm
from safro_pipeline.analysis.sequential.results import Assessment
from safro_pipeline.rollout.evidence import RolloutEvidence
from safro_pipeline.rollout.gain import describe_gain
from safro_pipeline.rollout.history import get_first_day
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
    if "holdback" in evidence and (harm := _find_harm(evidence["holdback"])):
        editor.roll_back_model("auto_rollback", f"under {state.promoted}, {harm}")
        return editor.state
    if "canary" in evidence:
        _decide_canary(editor, evidence["canary"], is_check_failing)
    _maintain_holdback(editor)
    return editor.state


def _maintain_holdback(editor: StateEditor) -> None:
    promoted = editor.state.promoted
    if not editor.state.allocation and editor.get_holdback_share():
        editor.renew_holdback("the promoted model had no holdback")
    elif not (promoted and editor.find_arm("holdback")):
        return
    elif (day_count := _count_days(editor, "holdback")) >= editor.settings.holdback_days:
        editor.renew_holdback(f"no harm was shown in {day_count} days")


def _decide_canary(editor: StateEditor, evidence: RolloutEvidence, is_check_failing: bool) -> None:
    state, settings = editor.state, editor.settings
    elapsed_days, evidence_days = _count_days(editor, "canary"), len(evidence.assessments)
    if not evidence.assessments:
        if elapsed_days >= settings.idle_days:
            editor.end_canary("retire", f"it served no logged request in {elapsed_days} days")
        return
    if harm := _find_harm(evidence):
        editor.end_canary("abort", harm)
        return
    if is_check_failing:
        return
    if evidence.compliance < settings.min_compliance:
        if evidence_days >= settings.min_days or elapsed_days >= settings.max_days:
            share = f"{evidence.compliance:.0%}"
            editor.end_canary("retire", f"only {share} of requests were served as assigned")
        return

    latest = evidence.assessments[-1]
    gain = latest.metrics.get(SATISFACTION.name)
    summary = describe_effect(SATISFACTION.name, gain) if gain else "it had too few users"
    proof = describe_gain(evidence.assessments, state.canary_margin)
    is_gain_shown = proof is not None
    unproved = latest.list_guardrails("unproved", "suspect")
    if is_gain_shown and not unproved and evidence_days >= settings.min_days:
        if settings.approval == "manual" or state.canary_needs_approval:
            state.awaiting_approval = evidence.model
        else:
            editor.promote_model(evidence.model, "rollout", f"{proof}, within the guardrails")
    elif state.awaiting_approval == evidence.model:
        return  # it was proved at an earlier look, and only harm withdraws it
    elif elapsed_days >= settings.max_days * (2 if is_gain_shown else 1):
        blocker = f"{', '.join(unproved)} stayed unproved" if is_gain_shown else summary
        editor.end_canary("retire", f"after {elapsed_days} days, {blocker}")
    elif gain and gain.difference.value <= 0 and evidence_days >= settings.max_days / 2:
        editor.end_canary("retire", f"after {elapsed_days} days, {summary}")
    elif evidence_days >= settings.ramp_days and _is_safe_to_ramp(latest):
        editor.ramp_canary(f"no sign of harm in {evidence_days} days")


def _find_harm(evidence: RolloutEvidence) -> str | None:
    """Return the evidence of harm, or None. Low compliance only dilutes it, so it still counts."""
    if not evidence.assessments:
        return None
    latest = evidence.assessments[-1]
    gain = latest.metrics.get(SATISFACTION.name)
    if gain and gain.difference.high < 0:
        return describe_effect(SATISFACTION.name, gain)
    return describe_harm(latest)


def _is_safe_to_ramp(assessment: Assessment) -> bool:
    """Return False if a single look, which needs less evidence than an abort, shows a loss."""
    gain = assessment.metrics.get(SATISFACTION.name)
    is_worse = bool(gain and gain.fixed_horizon and gain.fixed_horizon.high < 0)
    return not is_worse and not assessment.list_guardrails("suspect")


def _count_days(editor: StateEditor, name: ArmName) -> int:
    """Return how many days of the log have passed since the arm's users were drawn."""
    return (editor.through - get_first_day(editor.state, name)).days + 1
