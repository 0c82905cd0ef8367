"""The first job of `safro label`: parse the inputs, and stage their rows with no shuffle."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import pyarrow as pa

from etl.engine.exchange import reduce_values
from etl.engine.tasks import Stage, plan_tasks
from etl.feedback.rules import FeedbackRules
from etl.ingest.parser import ParsedBatch, RowParser
from etl.ingest.planning import IngestPlan
from etl.ingest.statistics import IngestStatistics, merge_statistics
from etl.jobs.forget.denylist import Denylist
from etl.jobs.forget.feedback_rows import find_forgotten_feedback
from etl.schemas import ACTIVITY, EVENTS, FEEDBACK, FORGOTTEN, REJECTS, Table
from etl.tables.data_files import COMPRESSION_RATIO, DataFileWriter
from etl.tables.staging import (
    RowEdit,
    StagedFile,
    TableRows,
    count_rows,
    rewrite_files,
    select_files,
    stage_input_rows,
)
from safro.lake import storage
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


INPUT_TABLES = {"log": EVENTS, "feedback": FEEDBACK, "activity": ACTIVITY}


@dataclass(frozen=True)
class StagedInputs:
    """The staged rows of a run's inputs. The counters are by table name."""

    files: Sequence[StagedFile]
    statistics: IngestStatistics
    duplicate_counts: Counter[str]  # copies that were not staged
    forgotten_counts: Counter[str]  # rows of forgotten users, which were not staged
    denylist_entries: pa.Table  # for the searches in those rows

    @classmethod
    def merge_parts(cls, parts: Iterable[StagedInputs]) -> StagedInputs:
        """Return the union of `parts`."""
        parts = list(parts)
        entries = [FORGOTTEN.arrow_schema.empty_table(), *(part.denylist_entries for part in parts)]
        return cls(
            [staged for part in parts for staged in part.files],
            merge_statistics(part.statistics for part in parts),
            sum((part.duplicate_counts for part in parts), Counter()),
            sum((part.forgotten_counts for part in parts), Counter()),
            pa.concat_tables(entries),
        )


def stage_inputs(
    spark: SparkSession, writer: DataFileWriter, plan: IngestPlan, denylist: Denylist
) -> StagedInputs:
    """Parse every input of `plan`, and stage the rows and rejects that `denylist` admits."""
    sizes = [split.size_bytes * COMPRESSION_RATIO for split in plan.splits]
    stages: list[Stage[Iterable[ParsedBatch]]] = []
    if plan.splits:
        splits = Stage.from_items(spark, plan_tasks(spark, plan.splits, sizes))
        stages.append(splits.map(lambda group: chain.from_iterable(s.read() for s in group)))
    for delta_input in plan.delta_inputs:
        from etl.ingest.frames import load_delta_input  # imports Spark SQL, which tasks do not need

        frame, parser = load_delta_input(spark, delta_input)
        stages.append(Stage.from_frame(frame).map(partial(_parse_batches, parser)))
    stage_batches = partial(_stage_batches, writer, denylist)
    inputs = StagedInputs.merge_parts(
        reduce_values(stage.map(stage_batches), StagedInputs.merge_parts) for stage in stages
    )
    if not inputs.denylist_entries.num_rows:
        return inputs
    # A rejected line may name only a search which this run added.
    edit = partial(drop_denylisted_rows, denylist.with_entries(inputs.denylist_entries))
    return _edit_staged_rows(
        spark, writer, inputs, REJECTS, select_files(inputs.files, REJECTS), edit
    )


def drop_forgotten_feedback(
    spark: SparkSession,
    writer: DataFileWriter,
    inputs: StagedInputs,
    denylist: Denylist,
    event_files: Sequence[DataFile],
    rules: FeedbackRules,
) -> StagedInputs:
    """Return `inputs` without the feedback that joins a forgotten request, given all others."""
    files = select_files(inputs.files, FEEDBACK)
    forgotten = find_forgotten_feedback(spark, denylist, files, event_files, rules)
    files = [file for file in files if file.partition["day"] in forgotten.days]
    return _edit_staged_rows(spark, writer, inputs, FEEDBACK, files, forgotten.drop_rows)


def drop_denylisted_rows(denylist: Denylist, table: Table, rows: pa.Table) -> TableRows:
    """Yield `table` with those of its `rows` that name no forgotten user."""
    yield table, rows.filter(~denylist.match_rows(table, rows))


def _parse_batches(parser: RowParser, batches: Iterable[pa.RecordBatch]) -> Iterable[ParsedBatch]:
    return chain.from_iterable(map(parser.parse_table, batches))


def _stage_batches(
    writer: DataFileWriter, denylist: Denylist, batches: Iterable[ParsedBatch]
) -> StagedInputs:
    statistics, forgotten_counts = [], Counter[str]()
    entries = [FORGOTTEN.arrow_schema.empty_table()]

    def iter_admitted_rows() -> TableRows:
        for batch in batches:
            statistics.append(batch.statistics)
            for table, rows in ((batch.table, batch.rows), (REJECTS, batch.rejects)):
                if denylist and (is_forgotten := denylist.match_rows(table, rows)).any():
                    forgotten_counts[table.name] += int(is_forgotten.sum())
                    if table == EVENTS:
                        entries.append(denylist.digest_searches(rows.filter(is_forgotten)))
                    rows = rows.filter(~is_forgotten)
                yield table, rows

    files, duplicate_counts = stage_input_rows(writer, iter_admitted_rows())
    return StagedInputs(
        files,
        merge_statistics(statistics),
        duplicate_counts,
        forgotten_counts,
        pa.concat_tables(entries),
    )


def _edit_staged_rows(
    spark: SparkSession,
    writer: DataFileWriter,
    inputs: StagedInputs,
    table: Table,
    files: Sequence[DataFile],
    edit: RowEdit,
) -> StagedInputs:
    """Return `inputs` with `edit` applied to its `files` of `table`, to drop forgotten rows."""
    if not files:
        return inputs
    added = rewrite_files(spark, writer, {table.name: files}, edit).added
    locations = {file.location for file in files}
    storage.delete_files(locations)
    dropped_count = sum(file.rows for file in files) - count_rows(added, table)
    return replace(
        inputs,
        files=[
            *(staged for staged in inputs.files if staged.file.location not in locations),
            *added,
        ],
        forgotten_counts=inputs.forgotten_counts + Counter({table.name: dropped_count}),
    )
