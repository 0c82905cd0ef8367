"""What a lake holds and serves, from its small files alone."""

from datetime import date, datetime
from typing import Any

from pydantic import BaseModel

from expectations.results import read_validation
from safro_pipeline.context import StepContext
from safro_pipeline.rollout.history import describe_event, get_model_shares, list_allocation_changes
from safro_pipeline.run_record import Run, RunRegistry
from safro_pipeline.stored_settings import read_stored_settings, select_settings_in_force


class CheckStatus(BaseModel):
    """The outcome of the last `safro check`."""

    through: date | None
    success: bool


class LakeStatus(BaseModel):
    """The output of `safro status`."""

    lake: str
    format_version: int
    timezone: str
    first_day: date | None
    through: date | None
    events: int
    searches: int
    labelled: int
    mean_satisfaction: float | None
    thin_days: list[date]
    objectives: list[str]
    table_versions: dict[str, int]
    last_check: CheckStatus | None
    forget_pending: bool
    promoted: str | None
    canary: str | None
    allocation_id: str | None
    serving: dict[str, float]  # the share of users, by model
    serving_since: datetime | None  # None if nothing was ever changed
    last_change: str | None
    awaiting_approval: str | None
    rollback_holds: bool
    newest_evaluated: str | None
    verdict: str | None
    production_weights: dict[str, float]  # by objective; empty if they are unknown
    settings: dict[str, Any]  # those in force that a lake stores, by dotted key
    last_loosening: str | None
    next_step: str


def read_status(context: StepContext) -> LakeStatus:
    """Return the status of the published lake."""
    lake, manifest, settings = context.lake, context.manifest, context.settings
    registry = RunRegistry(lake.location)
    state, newest = context.promotion_state, registry.find_newest_evaluated_run()
    changes, check = list_allocation_changes(state), read_validation(lake.location, "check")
    days = manifest.days.values()
    labelled_count = sum(day.labelled for day in days)
    satisfaction_sum = sum(day.satisfaction_sum for day in days)
    production, stored = state.production, read_stored_settings(lake)
    loosenings = [f"{c.at:%Y-%m-%d %H:%M} UTC: {c}" for c in stored.changes if c.is_looser]
    return LakeStatus(
        lake=lake.location,
        format_version=manifest.format_version,
        timezone=settings.timezone,
        first_day=min(manifest.days, default=None),
        through=manifest.through,
        events=sum(manifest.event_days.values()),
        searches=sum(day.searches for day in days),
        labelled=labelled_count,
        mean_satisfaction=round(satisfaction_sum / labelled_count, 6) if labelled_count else None,
        thin_days=[day for day, stats in manifest.days.items() if stats.thin],
        objectives=list(settings.fusion.objectives),
        table_versions=manifest.tables,
        last_check=CheckStatus(through=check.through, success=check.success) if check else None,
        forget_pending=manifest.forget_pending,
        promoted=state.promoted,
        canary=state.canary,
        allocation_id=state.allocation.allocation_id if state.allocation else None,
        serving=get_model_shares(state.allocation, state.promoted),
        serving_since=changes[-1].at.replace(microsecond=0) if changes else None,
        last_change=describe_event(changes[-1]) if changes else None,
        awaiting_approval=state.awaiting_approval,
        rollback_holds=state.held,
        newest_evaluated=newest.run_id if newest else None,
        verdict=newest.verdict if newest else None,
        production_weights=dict(
            zip(production.objectives, production.production_weights, strict=True)
        )
        if production
        else {},
        settings=select_settings_in_force(settings),
        last_loosening=loosenings[-1] if loosenings else None,
        next_step=_choose_next_step(context, newest, bool(check and not check.success)),
    )


def _choose_next_step(context: StepContext, newest: Run | None, is_check_failing: bool) -> str:
    """Return the most urgent action that needs a person, or else what the next night will do."""
    manifest, state = context.manifest, context.promotion_state
    if manifest.forget_pending:
        return "Run `safro forget` again: old files still hold the forgotten users."
    if is_check_failing:
        return "Fix the cause that `safro check` names. Nothing is trained until it passes."
    if run_id := state.awaiting_approval:
        evaluation = newest.evaluation if newest and newest.run_id == run_id else None
        is_proved = run_id == state.canary or bool(evaluation and evaluation.promotable)
        command = "safro promote" if is_proved else "safro promote --canary"
        return f"Review run {run_id} in `safro report`, and approve it with `{command}`."
    if state.held:
        return "A rollback holds promotion. When its cause is fixed, run `safro rollback --lift`."
    if not manifest.objectives:
        return "Fix what `safro insights` lists. To train, log each result's position and scores."
    if not state.production:
        return "Name the production weights: `safro promote --weights W1,W2,...`."
    if state.canary:
        return f"Nothing. Each `safro run` ramps, promotes or withdraws the canary {state.canary}."
    if not newest:
        return "Train the first model: `safro train`."
    return "Nothing. Each `safro run` trains a challenger, and submits it if it is promising."
