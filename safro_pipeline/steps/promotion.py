"""Changing what is served: submitting a challenger, and the manual commands."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

from etl.tables.lake import Lake
from etl.tables.lock import acquire_lock
from safro.assignment import PRODUCTION
from safro.bundle import Bundle
from safro.errors import InputError, LakeStateError
from safro.lake.manifest import Manifest
from safro.lake.promotion_state import PromotionState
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
            _prepare_serving(lake, run, state)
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
            _require_possible_canary(lake, run, editor)
        holdback = editor.find_arm("holdback")
        is_holdback_current = editor.get_holdback_share() == (holdback.threshold if holdback else 0)
        if canary and run.run_id != state.canary:
            editor.start_canary(run.run_id, "by `safro promote --canary`")
        elif not canary and run.run_id == state.promoted and is_holdback_current:
            editor.record_event("manual", "it was promoted already")
        elif not canary:
            editor.promote_model(run.run_id, "manual", f"its verdict is {run.verdict or 'unknown'}")
        state.held = False
        _prepare_serving(lake, run, state)
    return run


def roll_back(context: StepContext, canary_only: bool = False) -> PromotionState:
    """Withdraw the canary and, unless `canary_only`, the promoted model, and set the hold."""
    with edit_promotion_state(context) as editor:
        state = editor.state
        if state.promoted and not canary_only:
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
        can_serve = cache(partial(_can_serve_with_production, lake, manifest))
        editor = StateEditor(original.model_copy(deep=True), manifest.through, settings, can_serve)
        yield editor
        if editor.state != original:
            lock.confirm_ownership()
            lake.registry.save_promotion_state(editor.state)
        promoted = editor.state.promoted
        if promoted and promoted != original.promoted and not can_serve(promoted):
            logger.warning(f"Warning: {promoted} gets no holdback, because {NO_PRODUCTION_ARM}.")


def _can_serve_with_production(lake: Lake, manifest: Manifest, run_id: str) -> bool:
    fusion = RunRegistry(lake.location).get_trained_run(run_id).settings.fusion
    lake_objectives = resolve_settings(manifest, {}).fusion.objectives
    return bool(fusion.production_weights) and fusion.objectives == lake_objectives


def _prepare_serving(lake: Lake, run: Run, state: PromotionState) -> None:
    """Raise if the bundle does not load. The first served run fixes the production weights."""
    Bundle.read(lake.registry.get_bundle_path(run.run_id))
    if set(state.served) <= {run.run_id} or not state.production_weights:
        state.production_weights = tuple(run.settings.fusion.production_weights)


def _require_possible_canary(lake: Lake, run: Run, editor: StateEditor) -> None:
    """A caller passes one `scores` array, whichever model the user is assigned to."""
    prefix = f"Run {run.run_id} cannot be the canary, because"
    if not (promoted := editor.state.promoted):
        if not editor.can_serve_with_production(run.run_id):
            raise LakeStateError(f"{prefix} {NO_PRODUCTION_ARM}.")
        return
    if promoted == run.run_id:
        raise LakeStateError(f"{prefix} it is promoted.")
    expected = RunRegistry(lake.location).get_trained_run(promoted).settings.fusion.objectives
    if (actual := run.settings.fusion.objectives) != expected:
        raise LakeStateError(
            f"{prefix} fusion.objectives is {list(actual)} for it and {list(expected)} for the "
            f"promoted model {promoted}."
        )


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
    label_definition = resolve_settings(manifest, {}).get_label_definition()
    if any(describe_differences(run.manifest.settings, label_definition)):
        return "the labels have been redefined since it was evaluated"
    return None
