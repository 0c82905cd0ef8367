"""Reading and describing the history of a PromotionState. Imports nothing heavy."""

from datetime import date, timedelta

from safro.assignment import PRODUCTION, Allocation, ArmName
from safro.lake.promotion_state import EventType, PromotionEvent, PromotionState

EVENT_TITLES: dict[EventType, str] = {
    "production": "recorded the production weights",
    "weights": "deployed the production weights",
    "evaluation": "promoted",
    "manual": "promoted by hand",
    "rollout": "promoted",
    "rollback": "rolled back by hand to",
    "auto_rollback": "rolled back to",
    "stale": "withdrew the stale model",
    "lift": "lifted the hold on",
    "canary": "started the canary",
    "ramp": "ramped the canary",
    "abort": "aborted the canary",
    "retire": "retired the canary",
    "holdback": "reset the holdback of",
}


def get_first_day(state: PromotionState, name: ArmName) -> date:
    """Return the first day of the log that the current arm `name` can have served."""
    through = state.list_arm_changes(name)[0].through
    assert through is not None  # only format 1 events lack it, and they have no arms
    return through + timedelta(days=1)


def list_allocation_changes(state: PromotionState) -> list[PromotionEvent]:
    """Return the events that changed what some user gets, oldest first."""
    changes: list[PromotionEvent] = []
    for event in state.changes:
        is_repeat = changes and event.allocation and event.allocation == changes[-1].allocation
        is_initial = event.how == "production" and not event.allocation
        if event.how != "lift" and not is_repeat and not is_initial:
            changes.append(event)
    return changes


def find_allocation_change_days(state: PromotionState) -> set[date]:
    """Return the first day of the log under each new allocation.

    A change that is made during a day affects only part of it, and all of the next.
    """
    events = list_allocation_changes(state)
    return {event.through + timedelta(days=1) for event in events if event.through}


def get_model_shares(allocation: Allocation | None, promoted: str | None) -> dict[str, float]:
    """Return the share of users that each model serves."""
    if allocation is None:
        return {promoted or PRODUCTION: 1.0}
    models: dict[str, str] = {arm.name: arm.model for arm in allocation.arms}
    shares = dict.fromkeys(allocation.models, 0.0)
    for name, share in allocation.compute_shares().items():
        shares[models.get(name, allocation.default_model)] += share
    return {model: round(share, 4) for model, share in shares.items()}


def describe_event(event: PromotionEvent) -> str:
    """Return one line that says what `event` did and why."""
    action = EVENT_TITLES[event.how]
    if event.how not in ("production", "weights"):
        action += f" {event.run_id or PRODUCTION}"
    if event.allocation and event.how in ("canary", "ramp"):
        action += f" on {event.allocation.compute_shares()['canary']:.0%} of users"
    return f"{action}: {event.reason}" if event.reason else action
