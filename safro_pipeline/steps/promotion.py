"""Changing what is served: submitting a challenger, and the manual commands."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from etl.tables.lock import acquire_lock
from safro.assignment import PRODUCTION
from safro.bundle import Bundle
from safro.errors import InputError, LakeStateError
from safro.lake.manifest import Manifest
from safro.lake.promotion_state import PromotionState
from safro_pipeline.alerts import announce_changes
from safro_pipeline.context import StepContext
from safro_pipeline.rollout.admission import (
    NO_PRODUCTION_ARM,
    admit_challenger,
    compute_canary_margin,
)
from safro_pipeline.rollout.transitions import StateEditor
from safro_pipeline.run_record import Run, RunRegistry
from safro_pipeline.settings import describe_differences, resolve_settings

logger = logging.getLogger(__name__)


def submit_challenger(context: StepContext, run: Run) -> None:
    """Promote `run`, make it the canary, or leave it unserved, and log which and why."""
    if not run.evaluation:
        raise InputError(f"Run {run.run_id} has no verdict yet: run `--step evaluate`.")
    with edit_promotion_state(context) as editor:
        lake, state = context.lake, editor.state
        if run.run_id not in (state.promoted, state.canary):
            promoted = state.promoted and RunRegistry(lake.location).find_run(state.promoted)
            margin = compute_canary_margin(run, promoted or None)
            blocker = _find_promotion_blocker(context.manifest, run, state) or admit_challenger(
                editor, context.manifest, run.run_id, run.evaluation.promotable, margin
            )
            if blocker:
                logger.info(f"Run {run.run_id} is not promoted: {blocker}.")
                return
            Bundle.read(lake.registry.get_bundle_path(run.run_id))  # raises if it is damaged
    role = "promoted" if state.promoted == run.run_id else "the canary"
    logger.info(f"Run {run.run_id} is {role}.")


def promote_manually(context: StepContext, run_id: str | None, canary: bool) -> Run:
    """Promote a run, or make it the canary, whatever its verdict, and lift a rollback's hold.

    Without `run_id`, take the run that awaits approval.
    """
    with edit_promotion_state(context) as editor:
        lake, state = context.lake, editor.state
        if not (run_id := run_id or state.awaiting_approval):
            raise LakeStateError("No run awaits approval. Name one: `safro promote RUN`.")
        run = RunRegistry(lake.location).get_trained_run(run_id)
        if canary:
            _require_possible_canary(run, state)
        holdback = editor.find_arm("holdback")
        is_holdback_current = editor.get_holdback_share() == (holdback.threshold if holdback else 0)
        if canary and run.run_id != state.canary:
            editor.start_canary(run.run_id, "by `safro promote --canary`")
        elif not canary and run.run_id == state.promoted and is_holdback_current:
            editor.record_event("manual", "it was promoted already")
        elif not canary:
            editor.promote_model(run.run_id, "manual", f"its verdict is {run.verdict or 'unknown'}")
        if run.run_id in state.stale_run_ids:
            state.change_day = None
        state.held = False
        Bundle.read(lake.registry.get_bundle_path(run.run_id))  # raises if it is damaged
    return run


def roll_back(context: StepContext, canary_only: bool = False) -> PromotionState:
    """Withdraw the canary and, unless `canary_only`, the last model or weights. Set the hold."""
    with edit_promotion_state(context) as editor:
        state = editor.state
        has_new_weights = len(state.served) - len(state.promoted_run_ids) > 1
        is_canary_newest = state.canary and not state.promoted
        if (
            has_new_weights
            and state.served[-1] == state.production
            and not (canary_only or is_canary_newest)
        ):
            editor.roll_back_weights()
        elif state.promoted and not canary_only:
            editor.roll_back_model("rollback", f"`safro rollback` withdrew {state.promoted}")
        elif state.canary:
            editor.end_canary("abort", "by `safro rollback`")
        else:
            missing = "There is no canary" if canary_only else "No model is promoted"
            raise LakeStateError(f"{missing}, so there is nothing to roll back.")
        state.held = True
    return state


def lift_hold(context: StepContext) -> PromotionState:
    """End a rollback's hold, and return the state."""
    with edit_promotion_state(context) as editor:
        if editor.state.held:
            editor.state.held = False
            editor.record_event("lift", "")
    return editor.state


@contextmanager
def edit_promotion_state(context: StepContext) -> Iterator[StateEditor]:
    """Yield an editor of the current state, and save the state if it changed without an error.

    The lock is not the lake's, so that a rollback never waits for a night's training.
    """
    lake, _ = context.lake, context.manifest  # raises before the lock creates a directory
    with acquire_lock(lake.get_path("models")) as lock:
        context.reload_manifest()
        manifest, original = context.manifest, lake.registry.read_promotion_state()
        assert manifest.through is not None
        settings = context.settings.rollout
        editor = StateEditor(original.model_copy(deep=True), manifest.through, settings)
        yield editor
        if editor.state != original:
            lock.confirm_ownership()
            lake.registry.save_promotion_state(editor.state)
    context.reload_manifest()
    context.store_settings()
    state = editor.state
    announce_changes(lake.location, original, state)
    if state.promoted not in (None, original.promoted) and not state.production:
        logger.warning(f"Warning: {state.promoted} gets no holdback, because {NO_PRODUCTION_ARM}.")


def _require_possible_canary(run: Run, state: PromotionState) -> None:
    if run.run_id == state.promoted or not (state.promoted or state.production):
        reason = "it is promoted" if state.promoted else NO_PRODUCTION_ARM
        raise LakeStateError(f"Run {run.run_id} cannot be the canary, because {reason}.")


def _find_promotion_blocker(manifest: Manifest, run: Run, state: PromotionState) -> str | None:
    """Return why `run` may be neither promoted nor the canary automatically, or None."""
    evaluation = run.evaluation
    assert evaluation
    if run.no_promote:
        return "it was trained with --no-promote"
    if not (evaluation.promotable or evaluation.canary_eligible):
        return " ".join([f"the verdict is {run.verdict}.", *evaluation.blockers]).rstrip(".")
    if state.held:
        return "a rollback holds until `safro rollback --lift`"
    if any(change.run_id == run.run_id for change in state.changes):
        return "it was served before and withdrawn"
    if (promoted := state.promoted or PRODUCTION) != evaluation.incumbent:
        return f"it was compared with {evaluation.incumbent}, and {promoted} is served now"
    if (
        state.production
        and run.settings.fusion.production_weights
        and (run.settings.fusion.get_formula() != state.production.get_formula())
    ):
        return "it was evaluated against other production weights than those deployed"
    objectives = run.settings.fusion.objectives
    if manifest.get_rescaling_day(objectives) > run.manifest.get_rescaling_day(objectives):
        return "one of its scores has been rescaled since it was trained"
    label_definition = resolve_settings(manifest, {}).get_label_definition()
    if any(describe_differences(run.manifest.settings, label_definition)):
        return "the labels have been redefined since it was evaluated"
    return None
