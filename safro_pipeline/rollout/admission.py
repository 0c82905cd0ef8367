"""The promotion rule for a challenger that the off-policy evaluation did not reject."""

from safro.lake.manifest import Manifest
from safro.lake.promotion_state import PromotionState
from safro_pipeline.rollout.history import get_first_day
from safro_pipeline.rollout.promotion_rule import RETRAINED_MARGIN
from safro_pipeline.rollout.traffic import is_canary_in_test
from safro_pipeline.rollout.transitions import StateEditor
from safro_pipeline.run_record import Run

NO_PRODUCTION_ARM = "the production weights are unknown"
_MIN_DATA_GROWTH = 2


def compute_canary_margin(run: Run, promoted: Run | None) -> float:
    """Return the non-inferiority margin of `run` as a canary, or 0 if it must show a gain.

    More data improves a model by less than a canary can show, so the first model of a young log
    would otherwise be served for ever.
    """
    evaluation = run.evaluation
    if not (promoted and evaluation and evaluation.incumbent == promoted.run_id):
        return 0.0
    has_grown = run.data.searches["train"] >= _MIN_DATA_GROWTH * promoted.data.searches["train"]
    is_predicted_better = (evaluation.predicted_gain or 0) > 0
    return RETRAINED_MARGIN if has_grown and is_predicted_better else 0.0


def admit_challenger(
    editor: StateEditor, manifest: Manifest, run_id: str, is_proved: bool, margin: float = 0.0
) -> str | None:
    """Promote the run if `is_proved` off-policy, else make it the canary, and return None.

    If it may not be served now, return the reason. `margin` is from `compute_canary_margin`.
    """
    state = editor.state
    # An automatic rollback shows that off-policy evidence is not enough for this log.
    promotes = is_proved and not _follows_automatic_rollback(state)
    if not (promotes or state.promoted or state.production):
        return f"it cannot be the canary, because {NO_PRODUCTION_ARM}"
    if state.canary:
        has_log_day = editor.through >= get_first_day(state, "canary")
        if is_canary_in_test(state, manifest) or not (promotes or has_log_day):
            return f"the canary {state.canary} is being tested"
    if editor.settings.approval == "manual":
        state.awaiting_approval = run_id
        command = "safro promote" if promotes else "safro promote --canary"
        return f'rollout.approval is "manual", so it awaits `{command}`'
    if promotes:
        editor.promote_model(run_id, "evaluation", "it is better off-policy, within the guardrails")
    elif is_proved:
        editor.start_canary(run_id, "the last promotion was rolled back automatically")
    elif margin and editor.settings.promote_retrained:
        reason = f"it has at least {_MIN_DATA_GROWTH} times the promoted model's training data"
        editor.start_canary(run_id, reason, margin)
    else:
        editor.start_canary(run_id, "it is promising off-policy, but unproved")
    return None


def _follows_automatic_rollback(state: PromotionState) -> bool:
    promotion_types = ("evaluation", "manual", "rollout", "auto_rollback")
    history = [change.how for change in state.changes if change.how in promotion_types]
    return history[-1:] == ["auto_rollback"]
