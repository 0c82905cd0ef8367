"""Which allocation served each day, according to the ids in the log."""

from collections import Counter
from datetime import date

from safro.assignment import Allocation, ArmName
from safro.lake.manifest import DayStats, Manifest
from safro.lake.promotion_state import PromotionState
from safro_pipeline.rollout.history import get_first_day

# The day of a change mixes two allocations. It counts only if the new one served this share.
_MIN_CHANGEOVER_SHARE = 0.9


def select_arm_days(
    state: PromotionState, name: ArmName, manifest: Manifest
) -> dict[date, Allocation]:
    """Return the days that are evidence on the current arm `name`, each with its allocation.

    A day belongs to the allocation whose id it logs most. Thin days are left out.
    """
    allocations = {
        change.allocation.allocation_id: change.allocation
        for change in state.list_arm_changes(name)
        if change.allocation
    }
    first_day, previous_id, selected = get_first_day(state, name), None, {}
    for day, stats in sorted(manifest.days.items()):
        counts = _count_requests(stats)
        if day < first_day or stats.thin or not counts:
            continue
        allocation_id, count = counts.most_common(1)[0]
        is_changeover, previous_id = allocation_id != previous_id, allocation_id
        total = sum(arm.requests for arm in stats.arms)
        if allocation_id in allocations and not (
            is_changeover and count < _MIN_CHANGEOVER_SHARE * total
        ):
            selected[day] = allocations[allocation_id]
    return selected


def is_canary_in_test(state: PromotionState, manifest: Manifest) -> bool:
    """Return whether there is a canary with traffic, which no challenger may replace."""
    return bool(state.canary and select_arm_days(state, "canary", manifest))


def compute_current_share(state: PromotionState, manifest: Manifest) -> float | None:
    """Return the share of the newest day's requests that name the current allocation.

    Return None if the allocation has no arms, or if that day is not entirely after its start.
    """
    if not (state.allocation and state.allocation.arms and manifest.through in manifest.days):
        return None
    change = next(change for change in state.changes if change.allocation == state.allocation)
    if change.through is None or (manifest.through - change.through).days < 2:
        return None
    stats = manifest.days[manifest.through]
    total = sum(arm.requests for arm in stats.arms)
    return _count_requests(stats)[state.allocation.allocation_id] / total if total else 0.0


def _count_requests(stats: DayStats) -> Counter[str]:
    """Return one day's number of requests by logged allocation id."""
    counts = Counter[str]()
    for arm in stats.arms:
        if arm.rollout:
            counts[arm.rollout] += arm.requests
    return counts
