"""What a lake's feedback records imply: which days are mature, and which amounts are ambiguous."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import date, timedelta

from etl.feedback.rules import DAY_S, FeedbackRules
from safro.errors import SettingsError
from safro.lake.feedback_records import AmountCounts, ObjectiveDay
from safro.lake.manifest import Manifest

MATURE_SHARE = 0.99  # of an objective's values arrive within its lag
MAX_AMBIGUOUS_SHARE = 0.01  # of the items that have an amount
# Recent feedback is that of the newest days, and of earlier ones until it has enough values.
_RECENT_DAYS, _MIN_RECENT_VALUES = 7, 100
_MIN_RECENT_AMBIGUOUS_ITEMS = 10
_MIN_DAILY_VALUES = 10  # at this rate, a day with no value is one that was not delivered yet


def find_last_mature_days(manifest: Manifest, rules: FeedbackRules) -> dict[str, date]:
    """Return the last mature day of each objective in the `feedback` table; date.max if all are.

    Delays are counted by the day on which feedback happened, not by that of its request. The
    newest days then show long delays in their true share, and a change of them at once.
    """
    through, last_days = manifest.through, {}
    assert through is not None
    for name in manifest.feedback_objectives:
        recent = _iter_recent_days(manifest, name)
        lags = sum((Counter(record.lag_counts) for _, record in recent), Counter[int]())
        complete_day = min(through, _find_last_delivered_day(manifest, name))
        last_day = max(
            complete_day - timedelta(days=_compute_lag_quantile(lags)),
            through - timedelta(days=math.ceil(rules.get_window_s(name) / DAY_S)),
        )
        last_days[name] = last_day if last_day < through else date.max
    return last_days


def require_aggregations(manifest: Manifest, rules: FeedbackRules) -> None:
    """Raise SettingsError if an objective with no aggregation often has different values for an
    item: in the `feedback` table, in its recent days, or in the sample of the log."""
    for name, counts in _iter_amount_counts(manifest):
        is_common = counts.ambiguous_items > MAX_AMBIGUOUS_SHARE * counts.items
        if is_common and not rules.get_aggregation(name):
            raise SettingsError(
                f"{counts.ambiguous_items:,} of {counts.items:,} items have several different "
                f"values of {name} for one request. If each is an event, such as a second order or "
                f'a refund, set feedback.{name}.aggregation="sum". If each includes the earlier '
                f'ones, such as a watch time so far, set it to "max". Nothing was changed.'
            )


def _iter_amount_counts(manifest: Manifest) -> Iterator[tuple[str, AmountCounts]]:
    for name in manifest.feedback_objectives:
        days = (day.objectives.get(name) for day in manifest.feedback_days.values())
        yield name, sum((record.amounts for record in days if record), AmountCounts())
        recent = sum((r.amounts for _, r in _iter_recent_days(manifest, name)), AmountCounts())
        if recent.ambiguous_items >= _MIN_RECENT_AMBIGUOUS_ITEMS:
            yield name, recent
    yield from manifest.readiness.amounts.items() if manifest.readiness else ()


def _iter_recent_days(manifest: Manifest, objective: str) -> Iterator[tuple[date, ObjectiveDay]]:
    """Yield the recent days on which `objective` has a matched value, newest first."""
    assert manifest.through is not None
    value_count = 0
    for key in sorted(manifest.feedback_days, reverse=True):
        record = manifest.feedback_days[key].objectives.get(objective)
        if record and record.lag_counts:  # only feedback with a time has lags
            day = date.fromisoformat(key)
            if (manifest.through - day).days >= _RECENT_DAYS and value_count >= _MIN_RECENT_VALUES:
                return
            value_count += sum(record.lag_counts.values())
            yield day, record


def _find_last_delivered_day(manifest: Manifest, objective: str) -> date:
    """Return the newest day with a value of `objective` if it came daily, and else date.max.

    An objective that the log itself has does not depend on the delivery of the `feedback` table.
    """
    logged = manifest.readiness and manifest.readiness.amounts.get(objective)
    newest = next((day for day, _ in _iter_recent_days(manifest, objective)), None)
    if newest is None or (logged and logged.items):
        return date.max
    days = (manifest.get_feedback_day(newest - timedelta(days=n)) for n in range(1, _RECENT_DAYS))
    counts = (
        sum(day.objectives.get(objective, ObjectiveDay()).lag_counts.values()) for day in days
    )
    return newest if min(counts) >= _MIN_DAILY_VALUES else date.max


def _compute_lag_quantile(lag_counts: Mapping[int, int]) -> int:
    """Return the smallest lag that covers MATURE_SHARE of the values, or 0 if there are none."""
    remaining = MATURE_SHARE * sum(lag_counts.values())
    for lag, count in sorted(lag_counts.items()):
        if (remaining := remaining - count) <= 0:
            return lag
    return 0
