"""The third job of `safro label`, with no shuffle: write the final files, grouped by day."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from etl.engine.tasks import plan_tasks, run_tasks
from etl.jobs.label.staged_results import DraftChunk, read_drafts
from etl.labels.population import DayContext, complete_labels
from etl.schemas import LABELS, SEARCHES, TABLES, USER_DAYS
from etl.settings import LabelSettings
from etl.tables.data_files import read_data_files
from etl.tables.duplicates import RowSet, decode_row_sets
from etl.tables.staging import COMPRESSION_RATIO, FileStager, StagedFile
from safro.lake.manifest import SATISFACTION_BINS, DayStats

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class LabelTotals(NamedTuple):
    """The fields of DayStats that are sums over completed labels."""

    sums: Counter[str]
    satisfaction_sum: float
    satisfaction_histogram: np.ndarray  # [SATISFACTION_BINS]


@dataclass(frozen=True)
class LabelWriter:
    """Completes drafts, and stages `labels` and, from `searches_from` on, the other two tables."""

    stager: FileStager
    contexts: Mapping[date, DayContext]
    searches_from: date
    settings: LabelSettings

    def write_days(
        self, spark: SparkSession, chunks: Sequence[DraftChunk], days: Mapping[date, DayStats]
    ) -> tuple[list[StagedFile], dict[date, DayStats]]:
        """Return the staged files of `chunks`, and their `days` with the label totals added."""
        chunks = sorted(chunks)
        tasks = plan_tasks(spark, chunks, [chunk.byte_count for chunk in chunks])
        files, totals = [], defaultdict(list)
        for results in run_tasks(spark, lambda task: list(self._write_chunks(task)), tasks):
            for day, day_files, day_totals in results:
                files += day_files
                totals[day].append(day_totals)
        return files, {day: _add_label_totals(days[day], parts) for day, parts in totals.items()}

    def _write_chunks(
        self, chunks: Sequence[DraftChunk]
    ) -> Iterator[tuple[date, list[StagedFile], LabelTotals]]:
        for day, day_chunks in groupby(chunks, key=lambda chunk: chunk.day):
            drafts = read_drafts(list(day_chunks))
            labels = complete_labels(drafts, self.contexts[day], self.settings)
            outputs = [(LABELS, labels)]
            if day >= self.searches_from:
                user_days = drafts.select(list(USER_DAYS.columns))
                user_days = user_days.filter(drafts["searches"].is_valid())
                outputs += [(SEARCHES, drafts), (USER_DAYS, user_days)]
            files = [self.stager.stage_day(table, rows) for table, rows in outputs]
            yield day, files, _sum_labels(labels)


def drop_duplicates(
    spark: SparkSession,
    stager: FileStager,
    files: Sequence[StagedFile],
    duplicates: Mapping[int, Sequence[RowSet]],
) -> dict[int, StagedFile]:
    """Return `files` without the rows in `duplicates`, by index. Emptied files are left out."""
    items = [
        (index, files[index], row_sets)
        for index, row_sets in sorted(duplicates.items())
        if sum(row_set.row_count for row_set in row_sets) < files[index].file.rows
    ]
    sizes = [staged.file.size * COMPRESSION_RATIO for _, staged, _ in items]
    kept = {index: staged for index, staged in enumerate(files) if index not in duplicates}
    tasks = plan_tasks(spark, items, sizes)
    for rewritten in run_tasks(spark, partial(_rewrite_files, stager), tasks):
        kept |= rewritten
    return kept


def _rewrite_files(
    stager: FileStager, items: Sequence[tuple[int, StagedFile, Sequence[RowSet]]]
) -> dict[int, StagedFile]:
    rewritten = {}
    for index, staged, row_sets in items:
        table = TABLES[staged.table_name]
        rows = read_data_files(table, [staged.file])
        rewritten[index] = stager.stage_day(
            table, rows.filter(~decode_row_sets(row_sets, len(rows)))
        )
    return rewritten


def _sum_labels(labels: pa.Table) -> LabelTotals:
    is_human = ~labels["automated"].to_numpy()
    satisfaction = labels["satisfaction"].to_numpy()[is_human]
    satisfaction = satisfaction[~np.isnan(satisfaction)]
    flags = {
        "reformulated": "reformulated",
        "quick_switches": "quick_switch",
        "retained": "retained",
    }
    sums = Counter(automated=int((~is_human).sum()), labelled=len(satisfaction))
    for name, column in flags.items():
        sums[name] = int(labels[column].fill_null(False).to_numpy()[is_human].sum())
    bins = np.minimum((satisfaction * SATISFACTION_BINS).astype(np.int64), SATISFACTION_BINS - 1)
    histogram = np.bincount(bins, minlength=SATISFACTION_BINS)
    return LabelTotals(sums, float(satisfaction.sum()), histogram)


def _add_label_totals(stats: DayStats, parts: Sequence[LabelTotals]) -> DayStats:
    histogram = np.sum([part.satisfaction_histogram for part in parts], axis=0)
    return stats.model_copy(
        update={
            **sum((part.sums for part in parts), Counter()),
            "satisfaction_sum": sum(part.satisfaction_sum for part in parts),
            "satisfaction_histogram": tuple(histogram.tolist()),
        }
    )
