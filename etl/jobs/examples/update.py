"""Bringing `examples` and `history` up to date, by rewriting only the days whose inputs changed.

The result equals a build from nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from etl.engine.exchange import Exchange
from etl.engine.tasks import Stage, count_tasks, plan_tasks, run_tasks
from etl.jobs.examples.attributed_feedback import stage_attributed_feedback
from etl.jobs.examples.building import BuildOptions, DayBuild, build_days
from etl.jobs.examples.day_inputs import LabelInputs
from etl.jobs.examples.history import (
    HISTORY_COLUMNS,
    StagedUserFeatures,
    build_history_rows,
    get_history_window,
)
from etl.jobs.examples.sources import ExampleSources
from etl.jobs.examples.summaries import InputSummary, summarize_days
from etl.jobs.examples.user_features import UserFeatureTable
from etl.jobs.forget.denylist import Denylist
from etl.schemas import EVENTS, EXAMPLES, LABELS, USER_DAYS, get_history_table
from etl.tables.data_files import DataFileWriter, select_schema
from etl.tables.scan import scan_files
from etl.tables.snapshot import LakeSnapshot, TableChange
from etl.tables.staged_results import read_staged_results
from safro.lake.delta_files import DataFile
from safro.lake.example_records import ExampleDay, merge_exclusions
from safro.lake.example_shards import MAX_SHARDS_PER_DAY, get_shard_day

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_SHARD_BYTES = 96 << 20  # of events in memory: about 23,000 searches with 50 candidates
_NARROW_ROW_BYTES = 100  # of `labels` and `user_days`, in memory
_USER_FEATURES = "user_features"


@dataclass(frozen=True)
class ExamplesUpdate:
    """The staged changes to `examples` and `history`."""

    changes: list[TableChange]
    days: dict[date, ExampleDay]  # for the next manifest
    rebuilt_day_count: int


class ExamplesUpdater:
    """Stages changes to the tables of `snapshot`. It commits nothing."""

    def __init__(
        self,
        spark: SparkSession,
        snapshot: LakeSnapshot,
        sources: ExampleSources,
        writer: DataFileWriter,
        feature_table: UserFeatureTable | None,
    ) -> None:
        self._spark, self._snapshot, self._sources, self._writer = spark, snapshot, sources, writer
        self._feature_table = feature_table
        self._feature_files: Mapping[date, Sequence[str]] = {}
        self._previous = sources.manifest.example_days
        self._example_files: dict[date, list[DataFile]] = defaultdict(list)
        for file in snapshot.list_files(EXAMPLES):
            self._example_files[get_shard_day(file.partition["shard"])].append(file)

    def stage_changes(self) -> ExamplesUpdate:
        """Stage the outdated days, the removal of those that left the window, and `history`."""
        records, summaries = self._plan_days()
        feedback_names = self._find_observed_objectives(records)
        if feedback_names != self._find_observed_objectives(self._previous):
            # Every day stores NaN for an objective that has no feedback, and 0 once it has some.
            summaries |= self._summarize_days([day for day in records if day not in summaries])
        rebuilt = sorted(summaries)
        self._stage_user_features(rebuilt)

        options = BuildOptions(
            self._sources.fusion,
            self._sources.feedback,
            feedback_names,
            stage_attributed_feedback(self._spark, self._snapshot, self._sources, rebuilt),
            self._sources.weight_orders,
        )
        builds = [self._plan_build(day, summaries[day].event_bytes) for day in rebuilt]
        shards = build_days(self._spark, builds, options, self._writer)
        expected_row_count = 0
        for day in rebuilt:
            exclusions = merge_exclusions(
                chain.from_iterable(shard.exclusions for shard in shards if shard.day == day)
            )
            count = self._sources.manifest.days[day].labelled
            count -= sum(exclusion.search_count for exclusion in exclusions)
            expected_row_count += count
            changes = {"example_count": count, "exclusions": exclusions}
            records[day] = records[day].model_copy(update=changes)
        outdated = [day for day in self._example_files if day in rebuilt or day not in records]
        removed = [file for day in outdated for file in self._example_files[day]]
        added = [file for shard in shards for file in shard.files]
        return ExamplesUpdate(
            changes=[
                TableChange(EXAMPLES, added, removed, expected_row_count),
                self._stage_history(),
            ],
            days=records,
            rebuilt_day_count=len(rebuilt),
        )

    def _stage_history(self) -> TableChange:
        """Stage a replacement of `history`: each user's features as of the lake's last day."""
        spark, through = self._spark, self._sources.through
        table = get_history_table(self._sources.layout.history_features)
        schemas = {
            USER_DAYS.name: select_schema(USER_DAYS, HISTORY_COLUMNS),
            _USER_FEATURES: select_schema(table, ["user_id", *table.user_features]),
        }
        files = self._snapshot.list_files(USER_DAYS, *get_history_window(through))
        batches = scan_files(spark, USER_DAYS, files, HISTORY_COLUMNS)
        inputs = [batches.map(lambda rows: (USER_DAYS.name, rows))]
        if feature_files := self._feature_files.get(through):
            stage = Stage.from_items(spark, feature_files)
            inputs.append(stage.map(lambda f: (_USER_FEATURES, read_staged_results([f], through))))
        task_count = count_tasks(spark, sum(file.rows for file in files) * _NARROW_ROW_BYTES)
        users = Exchange(schemas, "user_id").shuffle(inputs, task_count)
        rows = users.map(
            lambda t: build_history_rows(t[USER_DAYS.name], t[_USER_FEATURES], through)
        )
        added = rows.flat_map(partial(self._writer.write_rows, table)).collect()
        return TableChange(table, added, self._snapshot.list_files(table))

    def _stage_user_features(self, example_days: Collection[date]) -> None:
        """Stage the team's own features for the searches of `example_days`, and for `history`."""
        if self._feature_table:
            lake, sources = self._snapshot.lake, self._sources
            days = {sources.through, *(sources.get_history_days(day)[1] for day in example_days)}
            denylist = Denylist.read(lake, sources.manifest)
            self._feature_files = self._feature_table.stage_days(lake, days, denylist)

    def _plan_days(self) -> tuple[dict[date, ExampleDay], dict[date, InputSummary]]:
        """Return each day's record, with its old counts, and a summary of each changed day."""
        records, changed_days = {}, []
        for day in self._sources.list_days():
            previous = self._previous.get(day, ExampleDay())
            source = self._sources.digest_day(day)
            records[day] = previous.model_copy(update={"source": source})
            if source != previous.source:
                changed_days.append(day)
        summaries = self._summarize_days(changed_days)
        for day, summary in summaries.items():
            names = tuple(sorted(summary.feedback_names))
            records[day] = records[day].model_copy(update={"feedback_names": names})
        return records, summaries

    def _find_observed_objectives(self, records: Mapping[date, ExampleDay]) -> set[str]:
        names = {name for record in records.values() for name in record.feedback_names}
        names.update(self._sources.feedback.last_mature_days)
        return names.intersection(self._sources.fusion.objectives)

    def _summarize_days(self, days: Sequence[date]) -> dict[date, InputSummary]:
        day_files = [self._snapshot.list_files(EVENTS, day, day) for day in days]
        sizes = [self._sources.manifest.days[day].searches * _NARROW_ROW_BYTES for day in days]
        groups = plan_tasks(self._spark, day_files, sizes)
        summaries = chain.from_iterable(run_tasks(self._spark, summarize_days, groups))
        return dict(zip(days, summaries, strict=True))

    def _plan_build(self, day: date, event_bytes: int) -> DayBuild:
        return DayBuild(
            labels=self._get_label_inputs(day),
            event_files=self._snapshot.list_files(EVENTS, day, day + timedelta(days=1)),
            byte_count=event_bytes,
            shard_count=min(event_bytes // _SHARD_BYTES + 1, MAX_SHARDS_PER_DAY),
        )

    def _get_label_inputs(self, day: date) -> LabelInputs:
        first_day, last_day = self._sources.get_history_days(day)
        return LabelInputs(
            day=day,
            label_files=self._snapshot.list_files(LABELS, day, day),
            user_day_files=self._snapshot.list_files(USER_DAYS, first_day, last_day),
            user_features=StagedUserFeatures(
                last_day, self._sources.user_feature_names, self._feature_files.get(last_day, ())
            ),
        )
