"""Measuring a lake's feedback, resolving its rules, and describing its match rates."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date

from etl.feedback.maturity import find_last_mature_days, require_aggregations
from etl.feedback.rules import DAY_S, FeedbackRules
from etl.schemas import EVENTS, FEEDBACK
from etl.tables.snapshot import LakeSnapshot, TableChange
from safro.lake.feedback_records import FeedbackDay
from safro.lake.manifest import Manifest
from safro_pipeline.context import StepContext

_MISS_DESCRIPTIONS = {
    "unknown_search": "have a search_id that no recent request has",
    "outside_window": "are outside the window of {window_days:g} days",
    "ambiguous": "fit several requests",
    "item_not_shown": "name an item that was not shown",
}


def measure_feedback(
    context: StepContext, manifest: Manifest, changes: Sequence[TableChange] = ()
) -> Manifest:
    """Return `manifest` with the `feedback_days` of its tables after the staged `changes`.

    Spark starts only if a record is out of date.
    """
    from etl.jobs.feedback.day_records import update_feedback_days

    snapshot = LakeSnapshot(context.lake.location, manifest.tables)
    if not (feedback_files := snapshot.list_changed_files(FEEDBACK, changes)):
        return manifest.with_changes(feedback_days={})
    event_files, rules = (
        snapshot.list_changed_files(EVENTS, changes),
        context.settings.feedback_rules,
    )
    return update_feedback_days(context.open_spark, manifest, feedback_files, event_files, rules)


def resolve_feedback_rules(context: StepContext, manifest: Manifest | None = None) -> FeedbackRules:
    """Return the rules with each objective's maturity, or raise SettingsError if one is ambiguous.

    `manifest` is a result of `measure_feedback`, by default of the published one.
    """
    manifest = manifest or measure_feedback(context, context.manifest)
    rules = context.settings.feedback_rules
    require_aggregations(manifest, rules)
    return replace(rules, last_mature_days=find_last_mature_days(manifest, rules))


def attach_match_rates(manifest: Manifest, days: Iterable[date | None]) -> Manifest:
    """Return `manifest` with the match rates of the feedback of `days`, if they have any."""
    total = sum(map(manifest.get_feedback_day, days), FeedbackDay())
    if not total.rows:
        return manifest
    return manifest.with_changes(
        feedback_match_rate=total.matched_rows / total.rows,
        feedback_outcomes={name: record.outcomes for name, record in total.objectives.items()},
    )


def describe_match_rates(manifest: Manifest, rules: FeedbackRules) -> Iterator[str]:
    """Yield the match rate of the last run's feedback, and a line for each objective."""
    if manifest.feedback_match_rate is None:
        return
    yield f"Feedback match rate: {manifest.feedback_match_rate:.1%}."
    last_days = find_last_mature_days(manifest, rules)
    for name, outcomes in manifest.feedback_outcomes.items():
        total, window_days = sum(outcomes.values()), rules.get_window_s(name) / DAY_S
        parts = [
            f"{outcomes.get('matched', 0) / total:.1%} of {total:,} values match"
            if total
            else "no values"
        ]
        parts += [
            f"{outcomes[cause]:,} {description.format(window_days=window_days)}"
            for cause, description in _MISS_DESCRIPTIONS.items()
            if cause in outcomes
        ]
        last_day = last_days.get(name, date.max)
        maturity = f" Its days are mature through {last_day}." if last_day < date.max else ""
        yield f"  {name}: {'; '.join(parts)}.{maturity}"
    for name in sorted(rules.settings.keys() - {*manifest.objectives, *last_days}):
        yield f"  {name}: has [feedback.{name}], but no score and no separate feedback."
