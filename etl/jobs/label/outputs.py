"""The third job of `safro label`, with no shuffle: write the final files, grouped by day."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from etl.engine.tasks import count_tasks, group_items, run_tasks
from etl.labels.population import DayContext, complete_labels
from etl.schemas import LABELS, SEARCHES, USER_DAYS
from etl.settings import LabelSettings
from etl.tables.data_files import DataFileWriter
from etl.tables.staged_results import read_staged_results
from etl.tables.staging import StagedFile, stage_rows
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
    """Completes labels, and stages them and, from `searches_from` on, the other two tables."""

    writer: DataFileWriter
    locations: Sequence[str]  # of the staged results that hold the partial labels
    contexts: Mapping[date, DayContext]
    searches_from: date
    settings: LabelSettings

    def write_days(
        self, spark: SparkSession, byte_counts: Mapping[date, int], days: Mapping[date, DayStats]
    ) -> tuple[list[StagedFile], dict[date, DayStats]]:
        """Return the staged files of `days`, and `days` with the label totals added."""
        task_count, items, sizes = count_tasks(spark, sum(byte_counts.values())), [], []
        for day, byte_count in sorted(byte_counts.items()):
            part_count = math.ceil(byte_count * task_count / sum(byte_counts.values()))
            items += [(day, slice(index, None, part_count)) for index in range(part_count)]
            sizes += [byte_count / part_count] * part_count
        files, totals = [], defaultdict(list)
        for results in run_tasks(
            spark, lambda task: list(self._write_parts(task)), group_items(items, sizes, task_count)
        ):
            for day, day_files, day_totals in results:
                files += day_files
                totals[day].append(day_totals)
        return files, {day: _add_label_totals(days[day], parts) for day, parts in totals.items()}

    def _write_parts(
        self, parts: Sequence[tuple[date, slice]]
    ) -> Iterator[tuple[date, list[StagedFile], LabelTotals]]:
        for day, selection in parts:
            if (rows := read_staged_results(self.locations[selection], day)) is None:
                continue
            labels = complete_labels(rows, self.contexts[day], self.settings)
            files = stage_rows(self.writer, LABELS, labels)
            if day >= self.searches_from:
                user_days = rows.select(list(USER_DAYS.columns)).filter(rows["searches"].is_valid())
                files += stage_rows(self.writer, SEARCHES, rows)
                files += stage_rows(self.writer, USER_DAYS, user_days)
            yield day, files, _sum_labels(labels)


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
