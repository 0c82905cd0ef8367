"""What a lake holds and serves, from its small files alone."""

from datetime import date, datetime

from pydantic import BaseModel

from expectations.results import read_validation
from safro_pipeline.context import StepContext
from safro_pipeline.rollout.history import describe_event, get_model_shares, list_allocation_changes
from safro_pipeline.run_record import RunRegistry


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


def read_status(context: StepContext) -> LakeStatus:
    """Return the status of the published lake."""
    lake, manifest, settings = context.lake, context.manifest, context.settings
    registry = RunRegistry(lake.location)
    state, newest = registry.read_promotion_state(), registry.find_newest_evaluated_run()
    changes, check = list_allocation_changes(state), read_validation(lake.location, "check")
    days = manifest.days.values()
    labelled_count = sum(day.labelled for day in days)
    satisfaction_sum = sum(day.satisfaction_sum for day in days)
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
    )
