"""From staged input rows to a complete, uncommitted update of a lake's tables and manifest."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import chain
from typing import TYPE_CHECKING

from etl.jobs.label.ingestion import INPUT_TABLES, StagedInputs
from etl.jobs.label.outputs import LabelWriter
from etl.jobs.label.relabel import RelabelPlan, RelabelResult, relabel_users
from etl.jobs.label.weight_counts import count_changed_weights
from etl.labels.kernel import LabelKernel, RowOutcome
from etl.labels.population import DayContext, build_day_contexts
from etl.labels.relatedness.rule import Relatedness
from etl.labels.window import LabelWindow, find_label_window
from etl.schemas import ACTIVITY, EVENTS, FEEDBACK, LABELS, REJECTS, SEARCHES, USER_DAYS, Table
from etl.settings import LabelSettings
from etl.tables.data_files import DataFileWriter
from etl.tables.snapshot import LakeSnapshot, LakeUpdate, TableChange, exclude_files
from etl.tables.staging import (
    Rewrite,
    StagedFile,
    count_rows,
    select_files,
)
from safro.lake import storage
from safro.lake.delta_files import DataFile
from safro.lake.manifest import Accounting, ArmRequests, DayStats, Manifest

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

ROW_TABLES = (EVENTS, FEEDBACK, ACTIVITY, REJECTS)  # those that hold input rows
_REQUIRED_TABLES = (EVENTS, REJECTS, SEARCHES, USER_DAYS, LABELS)  # exist from the first run on
_MAX_ARMS_PER_DAY = 32  # bounds the manifest if a log's `model` column means something else


@dataclass(frozen=True)
class UpdateContext:
    """The published state that an update starts from, and what it needs to run tasks."""

    spark: SparkSession
    manifest: Manifest
    snapshot: LakeSnapshot
    file_writer: DataFileWriter
    timezone: str
    settings: LabelSettings
    relatedness: Relatedness

    def list_remaining_files(self, table: Table, rewrite: Rewrite) -> list[DataFile]:
        """Return the published files of `table` that `rewrite` does not remove."""
        return exclude_files(self.snapshot.list_files(table), rewrite.removed.get(table.name, ()))


def compute_update(
    context: UpdateContext,
    rewrite: Rewrite,
    inputs: StagedInputs,
    through: date,
    restate: bool = False,
) -> LakeUpdate:
    """Drop duplicates, relabel the affected days, and return the staged result.

    Args:
        context: The published state.
        rewrite: Stored rows that were removed or edited.
        inputs: New rows.
        through: The last complete day after the update.
        restate: Relabel every day, instead of those that the changes affect.
    """
    staged, first_input_index = [*rewrite.added, *inputs.files], len(rewrite.added)
    stored = {t.name: context.list_remaining_files(t, rewrite) for t in (*ROW_TABLES, SEARCHES)}
    logged = (name for input_ in inputs.statistics.values() for name in input_.objectives)
    objectives = tuple(dict.fromkeys([*context.manifest.objectives, *logged]))
    plan = RelabelPlan(
        context.file_writer, context.timezone, stored, staged, first_input_index, bool(objectives)
    )
    read_window = _find_window(context, rewrite, staged, through, restate)
    kernel = LabelKernel(context.settings, context.relatedness, read_window)
    result = relabel_users(context.spark, plan, kernel)

    storage.delete_files(staged[index].file.location for index in result.deduplications)
    kept = [
        result.deduplications[index].files if index in result.deduplications else [file]
        for index, file in enumerate(staged)
    ]
    files = list(chain.from_iterable(kept))
    changes = [_build_row_change(table, rewrite, staged, files, result) for table in ROW_TABLES]
    event_files = [*stored[EVENTS.name], *select_files(files, EVENTS)]
    event_days = Counter[date]()
    for file in event_files:
        event_days[file.partition["day"]] += file.rows
    manifest = context.manifest
    if restate:  # the counts may be stale, as after a migration or another writer's change
        manifest = manifest.with_changes(weight_counts=(), other_weight_count=0)
        manifest = count_changed_weights(context.spark, manifest, [], event_files)
    elif manifest.weighted_event_count or any(
        "weights" in statistics.resolved_names for statistics in inputs.statistics.values()
    ):
        removed, added = rewrite.removed.get(EVENTS.name, ()), select_files(files, EVENTS)
        manifest = count_changed_weights(context.spark, manifest, removed, added)
    manifest = manifest.with_changes(
        through=through,
        event_days=dict(sorted(event_days.items())),
        objectives=objectives,
        relatedness=context.relatedness.fingerprint,
    )

    # Days that received only duplicates have not changed, so this window may be smaller.
    write_window = _find_window(context, rewrite, files, through, restate)
    manifest, label_changes = _write_labels(context, manifest, result, write_window)
    changes = [change for change in changes + label_changes if _is_needed(change)]
    kept_inputs = list(chain.from_iterable(kept[first_input_index:]))
    accounts = _account_for_inputs(inputs, kept_inputs, result, plan)
    manifest = manifest.with_changes(
        ingest=accounts or manifest.ingest,
        day_revisions=_increment_revisions(manifest, changes),
    )
    window_days = [day for day in event_days if read_window.events_from <= day <= through]
    row_sums = {
        "labelled_events": (
            sum(event_days[day] for day in window_days),
            list(result.totals.window_outcomes.values()),
        ),
        **{f"{name}_rows": _list_parts(account) for name, account in accounts.items()},
    }
    return LakeUpdate(manifest, changes, row_sums)


def _find_window(
    context: UpdateContext,
    rewrite: Rewrite,
    added: Iterable[StagedFile],
    through: date,
    restate: bool,
) -> LabelWindow:
    """Return the window of labels that `rewrite`, the `added` files and `through` affect."""
    published = context.manifest
    if restate or published.through is None:
        return LabelWindow.cover_from(through)
    names = (EVENTS.name, ACTIVITY.name)
    changed_days = [
        published.through + timedelta(days=1),
        *(file.partition["day"] for name in names for file in rewrite.removed.get(name, ())),
        *(staged.day for staged in added if staged.table_name in names),
    ]
    changed_day = min(filter(None, changed_days))
    return find_label_window(
        changed_day, through, published.days, context.settings, context.timezone
    )


def _build_row_change(
    table: Table,
    rewrite: Rewrite,
    staged: Sequence[StagedFile],
    kept: Sequence[StagedFile],
    result: RelabelResult,
) -> TableChange:
    row_count = count_rows(staged, table) - _count_duplicates(result, staged, table)
    removed = rewrite.removed.get(table.name, ())
    return TableChange(table, select_files(kept, table), removed, row_count)


def _write_labels(
    context: UpdateContext, manifest: Manifest, result: RelabelResult, window: LabelWindow
) -> tuple[Manifest, list[TableChange]]:
    """Stage `searches`, `user_days` and `labels` for `window`, and put its totals in `manifest`."""
    earlier = {day: stats for day, stats in manifest.days.items() if day < window.labels_from}
    summaries = {day: each for day, each in result.summaries.items() if day >= window.labels_from}
    user_counts = {day: stats.users for day, stats in earlier.items()}
    contexts = build_day_contexts(summaries, user_counts, window.through, context.settings)
    days = _build_day_stats(context.manifest, result, contexts, window)
    locations, settings = result.totals.label_files, context.settings
    writer = LabelWriter(context.file_writer, locations, contexts, window.events_from, settings)
    byte_counts = {day: summary.byte_count for day, summary in summaries.items()}
    files, completed_days = writer.write_days(context.spark, byte_counts, days)

    changes = []
    for table, first_day, row_counts in (
        (SEARCHES, window.events_from, {day: stats.searches for day, stats in days.items()}),
        (USER_DAYS, window.events_from, {day: stats.users for day, stats in days.items()}),
        (LABELS, window.labels_from, {day: stats.searches for day, stats in days.items()}),
    ):
        removed = context.snapshot.list_files(table, first_day)
        row_count = sum(count for day, count in row_counts.items() if day >= first_day)
        added = select_files(files, table)
        changes.append(TableChange(table, added, removed, row_count, first_day))
    return manifest.with_changes(days=dict(sorted((earlier | completed_days).items()))), changes


def _build_day_stats(
    published: Manifest,
    result: RelabelResult,
    contexts: Mapping[date, DayContext],
    window: LabelWindow,
) -> dict[date, DayStats]:
    """Return the totals of each day in `contexts` that do not depend on completed labels."""
    arms = defaultdict(list)
    for (day, rollout, model), request_count in result.totals.arm_counts.items():
        arms[day].append(ArmRequests(rollout=rollout, model=model, requests=request_count))
    days = {}
    for day, day_context in contexts.items():
        summary = result.summaries[day]
        day_arms = arms[day] if day >= window.events_from else published.days[day].arms
        by_size = sorted(day_arms, key=lambda arm: (-arm.requests, arm.model, arm.rollout or ""))
        days[day] = DayStats(
            users=summary.user_count,
            searches=summary.search_count,
            last_request_us=summary.last_request_us,
            thin=day_context.is_thin,
            arms=tuple(by_size[:_MAX_ARMS_PER_DAY]),
        )
    return days


def _account_for_inputs(
    inputs: StagedInputs, kept: Sequence[StagedFile], result: RelabelResult, plan: RelabelPlan
) -> dict[str, Accounting]:
    """Return each input's accounting. Every count is measured; none is derived from the others."""
    accounts = {}
    for name, statistics in inputs.statistics.items():
        table = INPUT_TABLES[name]
        duplicate_count = _count_duplicates(result, plan.staged, table, plan.first_input_index)
        forgotten = Counter(forgotten=inputs.forgotten_counts[table.name])
        outcomes = {
            outcome.name.lower(): result.totals.input_outcomes[outcome] for outcome in RowOutcome
        }
        accounts[name] = Accounting(
            read=statistics.row_count,
            kept=count_rows(kept, table),
            duplicate=inputs.duplicate_counts[table.name] + duplicate_count,
            rejected=dict(statistics.rejected + forgotten),
            outcomes=outcomes if table == EVENTS else {},
        )
    return accounts


def _list_parts(account: Accounting) -> tuple[int, list[int]]:
    kept = account.outcomes.values() or [account.kept]
    return account.read, [*kept, account.duplicate, *account.rejected.values()]


def _count_duplicates(
    result: RelabelResult, staged: Sequence[StagedFile], table: Table, first_index: int = 0
) -> int:
    return sum(
        deduplication.duplicate_count
        for index, deduplication in result.deduplications.items()
        if index >= first_index and staged[index].table_name == table.name
    )


def _increment_revisions(
    manifest: Manifest, changes: Iterable[TableChange]
) -> dict[str, dict[str, int]]:
    revisions = dict(manifest.day_revisions)
    for change in changes:
        name = change.table.name
        days = {file.partition["day"] for file in (*change.added, *change.removed)}
        incremented = {str(day): manifest.get_day_revision(name, day) + 1 for day in days}
        revisions[name] = dict(sorted((revisions.get(name, {}) | incremented).items()))
    return revisions


def _is_needed(change: TableChange) -> bool:
    return bool(change.added or change.removed or change.table in _REQUIRED_TABLES)
