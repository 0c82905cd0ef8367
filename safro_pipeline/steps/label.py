"""`safro label`: ingest, label, validate and publish."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

from etl.feedback.maturity import require_aggregations
from etl.ingest.planning import IngestPlan, plan_inputs
from etl.ingest.statistics import InputStatistics, check_statistics
from etl.jobs.forget.denylist import Denylist
from etl.jobs.label.edits import StoredRowEdit
from etl.jobs.label.ingestion import (
    INPUT_TABLES,
    StagedInputs,
    drop_forgotten_feedback,
    stage_inputs,
)
from etl.jobs.label.split_users import require_whole_users
from etl.jobs.label.unterminated_rows import track_unterminated_rows
from etl.jobs.label.update import UpdateContext, compute_update
from etl.jobs.label.user_sketches import sketch_daily_users
from etl.labels.through import infer_through
from etl.schemas import EVENTS, USER_DAYS
from etl.tables.snapshot import LakeUpdate, select_days
from etl.tables.staging import Rewrite, rewrite_files, select_files
from safro.errors import InputError, InsufficientDataError, LogFormatError
from safro.lake.delta_files import DataFile
from safro.lake.manifest import Accounting, Manifest
from safro.lake.promotion_state import PromotionState
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.settings import Settings, attach_settings
from safro_pipeline.steps.feedback import attach_match_rates, describe_match_rates, measure_feedback
from safro_pipeline.steps.migrate import migrate_lake
from safro_pipeline.steps.production import record_initial_weights, require_deployed_formula
from safro_pipeline.steps.readiness import attach_readiness, describe_readiness
from safro_pipeline.steps.relabelling import prepare_update

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _LabelOptions:
    paths: Mapping[str, Sequence[str]]  # by key of INPUT_TABLES; inputs with no path are absent
    through: date | None
    replace_days: Sequence[date]
    restate: bool


def label_logs(
    context: StepContext,
    logs: Sequence[str],
    feedback: Sequence[str] = (),
    activity: Sequence[str] = (),
    through: date | None = None,
    replace_days: Sequence[date] = (),
) -> None:
    """Add the inputs to the lake, relabel the affected days, and publish the result.

    The arguments are those of `safro label`. If there is nothing to do, Spark is not started.
    """
    paths = {"log": logs, "feedback": feedback, "activity": activity}
    paths = {name: locations for name, locations in paths.items() if locations}
    options = _LabelOptions(paths, through, replace_days, context.restate)
    inputs = [*logs, *feedback, *activity]
    context.lake.check_inputs(inputs)
    require_deployed_formula(context)
    # Planned before locking, so that a bad input fails at once and creates no lake.
    planned_for, plan = context.published, _plan_run(context, options)
    with context.lock_lake(create=bool(logs)):
        migrate_lake(context)
        if context.published != planned_for:
            plan = _plan_run(context, options)
        manifest = context.published or Manifest()
        is_advancing = through is not None and through > (manifest.through or date.min)
        if inputs or replace_days or context.restate or is_advancing:
            update = _stage_update(context, plan, options, prepare_update(context, inputs))
            manifest = context.commit_update("label", update)
        manifest = attach_settings(measure_feedback(context, manifest), context.overrides)
        if manifest != context.published or context.restate:
            manifest = attach_readiness(context, manifest)
            require_aggregations(manifest, context.settings.feedback_rules)
            context.publish_manifest(manifest)
        record_initial_weights(context)
    context.restate = False
    for line in _describe_run(context, options):
        logger.info(line)


def _plan_run(context: StepContext, options: _LabelOptions) -> IngestPlan:
    settings, published = context.settings, context.published
    if options.through and options.through > _get_today(settings):
        raise InputError(f"--through {options.through} is in the future.")
    objectives = [
        *settings.fusion.objectives,
        *(published.objectives if published else ()),
        *settings.feedback,
    ]
    logs, feedback, activity = (options.paths.get(name, ()) for name in INPUT_TABLES)
    return plan_inputs(logs, feedback, activity, settings.input, settings.timezone, objectives)


def _stage_update(
    step: StepContext, plan: IngestPlan, options: _LabelOptions, context: UpdateContext
) -> LakeUpdate:
    settings = step.settings
    spark, published, writer = context.spark, context.manifest, context.file_writer
    stored_denylist = Denylist.read(context.snapshot.lake, published)
    with log_step("Reading"):
        outdated_rows, noted_rows = track_unterminated_rows(
            plan.splits, published.unterminated_rows
        )
        inputs = stage_inputs(spark, writer, plan, stored_denylist)
        check_statistics(inputs.statistics, settings.input)
        _require_replacement_rows(context, inputs, options)
        is_new_zone = published.settings.get("timezone", settings.timezone) != settings.timezone
        edit = StoredRowEdit(
            settings.timezone if is_new_zone else None,
            list(options.replace_days),
            list(options.paths) or ["log"],
            outdated_rows,
        )
        files = edit.list_affected_files(context.snapshot)
        rewrite = rewrite_files(spark, writer, files, edit.edit_rows)
    event_files = _list_event_files(context, rewrite, inputs)
    if published.through is None and not event_files:
        account = next(iter(inputs.statistics.values()), None)
        rejected = f" Rejected: {_format_counts(account.rejected)}." if account else ""
        raise InsufficientDataError(
            f"{', '.join(options.paths['log'])} has no usable rows.{rejected}"
        )

    is_log_replaced = "log" in edit.replaced_inputs
    denylist = stored_denylist.with_replaced_days(options.replace_days if is_log_replaced else ())
    denylist = denylist.with_entries(inputs.denylist_entries)

    with log_step("Labelling"):
        inputs = drop_forgotten_feedback(
            spark, writer, inputs, denylist, event_files, settings.feedback_rules
        )
        through = _choose_through(context, settings, options, event_files)
        update = compute_update(context, rewrite, inputs, through, options.restate)
    if "log" in inputs.statistics:
        _require_few_conflicts(update.manifest.ingest["log"], settings.input.max_conflict_share)
        _require_whole_users(context, inputs.statistics["log"], update, settings)
    manifest = _match_feedback(step, inputs, update).with_changes(unterminated_rows=noted_rows)
    if options.paths and not inputs.statistics:  # every input is empty
        manifest = manifest.with_changes(ingest=dict.fromkeys(options.paths, Accounting()))
    update = replace(update, manifest=manifest)
    if denylist.entries != stored_denylist.entries:
        change = denylist.stage_change(context.snapshot, writer)
        update = replace(update, changes=[*update.changes, change])
    return update


def _list_event_files(
    context: UpdateContext, rewrite: Rewrite, inputs: StagedInputs
) -> list[DataFile]:
    """Return the files of all events that the lake will have. Staged ones may hold duplicates."""
    staged = select_files([*rewrite.added, *inputs.files], EVENTS)
    return context.list_remaining_files(EVENTS, rewrite) + staged


def _require_replacement_rows(
    context: UpdateContext, inputs: StagedInputs, options: _LabelOptions
) -> None:
    """Raise InputError if `--replace-day` would erase a day for which an input has no rows."""
    for day in options.replace_days:
        statistics = inputs.statistics
        lacking = [n for n in options.paths if n not in statistics or not statistics[n].days[day]]
        for name in lacking:
            is_stored = bool(context.snapshot.list_files(INPUT_TABLES[name], day, day))
            if is_stored or len(lacking) == len(options.paths):
                raise InputError(
                    f"--replace-day {day}: {', '.join(options.paths[name])} has no rows for that "
                    "day. Nothing was changed. To remove a day's log rows, name no file."
                )


def _choose_through(
    context: UpdateContext, settings: Settings, options: _LabelOptions, files: Sequence[DataFile]
) -> date:
    published = context.manifest
    if options.through:
        if options.restate or published.through is None:
            return options.through
        return max(options.through, published.through)
    first_day = published.through and published.through + timedelta(days=1)
    return infer_through(
        sketch_daily_users(context.spark, select_days(files, first_day)),
        _get_today(settings),
        published.through,
        {day: stats.users for day, stats in published.days.items()},
    )


def _match_feedback(context: StepContext, inputs: StagedInputs, update: LakeUpdate) -> Manifest:
    """Return the manifest of `update` with its feedback records and the inputs' match rates."""
    manifest = update.manifest
    if context.restate:  # another writer's changes of rows have no revision
        manifest = manifest.with_changes(feedback_days={})
    manifest = measure_feedback(context, manifest, update.changes)
    require_aggregations(manifest.with_changes(readiness=None), context.settings.feedback_rules)
    statistics = inputs.statistics.get("feedback")
    return attach_match_rates(manifest, statistics.days if statistics else ())


def _require_whole_users(
    context: UpdateContext, log: InputStatistics, update: LakeUpdate, settings: Settings
) -> None:
    """Look for the log's fallback ids among the users of its days and of their baselines."""
    if days := list(filter(None, log.days)):
        files = context.snapshot.list_changed_files(USER_DAYS, update.changes)
        first_day = min(days) - timedelta(days=settings.labels.baseline_days)
        require_whole_users(context.spark, log.fallback_hashes, select_days(files, first_day))


def _require_few_conflicts(account: Accounting, max_share: float) -> None:
    if (conflict_count := account.outcomes["conflict"]) > max_share * account.read:
        raise LogFormatError(
            f"{conflict_count:,} of {account.read:,} log rows give other scores, positions or "
            f"weights for a request that another row describes, above input.max_conflict_share="
            f"{max_share:g}. Nothing was changed. To correct a day, pass only its new version, "
            "with --replace-day DAY."
        )


def _get_today(settings: Settings) -> date:
    return datetime.now(ZoneInfo(settings.timezone)).date()


def _describe_run(context: StepContext, options: _LabelOptions) -> Iterator[str]:
    manifest = context.manifest
    for name, rows in manifest.ingest.items() if options.paths else ():
        reasons = f" ({_format_counts(rows.rejected)})" if rows.rejected else ""
        yield (
            f"{name.capitalize()} rows: {rows.read:,} read, {rows.kept:,} kept, "
            f"{rows.duplicate:,} duplicate, {sum(rows.rejected.values()):,} rejected{reasons}."
        )
        if rows.outcomes:
            yield (
                "Kept log rows: " + ", ".join(f"{n:,} {k}" for k, n in rows.outcomes.items()) + "."
            )
        if name == "feedback" and rows.read:
            yield from describe_match_rates(manifest, context.settings.feedback_rules)
    yield from _describe_weights(manifest, context.promotion_state)
    yield from describe_readiness(manifest.readiness)

    through = manifest.through
    assert through is not None
    search_count = sum(stats.searches for stats in manifest.days.values())
    yield f"Published {search_count:,} searches through {through}."
    if options.through and options.through < through:
        yield f"--through {options.through} was ignored: only --restate moves it back."
    if waiting := {day: count for day, count in manifest.event_days.items() if day > through}:
        next_day = through + timedelta(days=1)
        advice = f" If {next_day} is complete, add --through {next_day}."
        yield (
            f"Rows after {through} that wait for their day to be complete: "
            f"{sum(waiting.values()):,}.{advice if next_day in waiting else ''}"
        )


def _describe_weights(manifest: Manifest, state: PromotionState) -> Iterator[str]:
    if state.is_production_final or not manifest.weight_counts:
        return
    inferred = state.production and state.production.production_weights
    objectives = state.production.objectives if state.production else ()
    logged = manifest.find_dominant_weights(objectives)
    count = manifest.count_weights(objectives)[logged] if logged else manifest.weight_counts[0][1]
    share = count / manifest.weighted_event_count
    if inferred and logged and inferred != logged:
        yield (
            f"The production weights were inferred as {list(inferred)}, but {list(logged)} now has "
            f"{share:.0%} of rows. `safro promote --weights` changes them."
        )
    elif inferred:
        yield f"Inferred production weights: {list(inferred)}" + (
            f" ({share:.0%} of rows)." if logged else "."
        )
    else:
        yield (
            f"No logged weight vector dominates (the most frequent has {share:.0%} of rows). "
            "Set fusion.production_weights before training or serving."
        )


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items()) or "none"
