"""Per-day totals that the manifest lacks. They are cached, so a night reads only changed days."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, TypeAdapter, ValidationError

from etl.engine.tasks import plan_tasks, run_tasks
from etl.jobs.label.feedback_matches import count_matched_feedback, select_matchable_events
from etl.schemas import EVENTS, FEEDBACK, REJECTS, Table
from etl.tables.data_files import iter_data_file, read_data_files
from etl.tables.snapshot import LakeSnapshot
from safro.digest import digest_values
from safro.lake import storage
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_CACHE_VERSION = 1  # increment it when the definition of a total changes


class DayTotals(BaseModel):
    """One day's totals."""

    rejected_rows: int = 0  # of the log
    feedback_rows: int = 0
    matched_feedback_rows: int = 0
    score_moments: dict[str, list[float]] = {}  # count, sum and sum of squares of asinh(score)


_CACHE = TypeAdapter(dict[str, DayTotals])  # by the digest of a day's inputs


class DayTotalsReader:
    """Reads the totals of `snapshot`, given the scores' names and the attribution window."""

    def __init__(
        self,
        spark: SparkSession,
        snapshot: LakeSnapshot,
        objectives: Sequence[str],
        window_s: float,
    ) -> None:
        self._spark, self._snapshot = spark, snapshot
        self._objectives, self._window_s = objectives, window_s
        self._cache_location = storage.join_path(snapshot.lake, "quality", "day_totals.json")

    def read_totals(self, days: Sequence[date]) -> dict[date, DayTotals]:
        """Return the totals of `days`, and replace the cache with them."""
        digests, cached = {day: self._digest_inputs(day) for day in days}, self._read_cache()
        computed = self._compute_totals([day for day in days if digests[day] not in cached])
        totals = {day: computed.get(day) or cached[digests[day]] for day in days}
        content = _CACHE.dump_json({digests[day]: totals[day] for day in days})
        storage.write_bytes(self._cache_location, content)
        return totals

    def _read_cache(self) -> dict[str, DayTotals]:
        try:
            return _CACHE.validate_json(storage.read_bytes(self._cache_location))
        except FileNotFoundError, ValidationError:
            return {}

    def _digest_inputs(self, day: date) -> str:
        """Data files are immutable and uniquely named, so their names identify the rows."""
        files = self._list_files(FEEDBACK, [day])
        files += select_matchable_events(files, self._snapshot.list_files(EVENTS), self._window_s)
        files += self._list_files(EVENTS, [day]) + self._list_files(REJECTS, [day])
        names = sorted(file.location.rpartition("/")[2] for file in files)
        return digest_values(_CACHE_VERSION, day, self._objectives, self._window_s, names)

    def _compute_totals(self, days: Sequence[date]) -> dict[date, DayTotals]:
        spark, feedback_files = self._spark, self._list_files(FEEDBACK, days)
        rejects = run_tasks(spark, _count_log_rejects, self._group_files(REJECTS, days))
        rejected = sum(rejects, Counter[date]())
        event_files = self._snapshot.list_files(EVENTS)
        matched = count_matched_feedback(spark, feedback_files, event_files, self._window_s)
        moments: dict[tuple[str, date], np.ndarray] = defaultdict(lambda: np.zeros(3))
        groups = self._group_files(EVENTS, days) if self._objectives else []
        for result in run_tasks(spark, partial(_sum_score_moments, self._objectives), groups):
            for objective, day, sums in result:
                moments[objective, day] += sums
        return {
            day: DayTotals(
                rejected_rows=rejected[day],
                feedback_rows=sum(f.rows for f in feedback_files if f.partition["day"] == day),
                matched_feedback_rows=matched[day],
                score_moments={name: moments[name, day].tolist() for name in self._objectives},
            )
            for day in days
        }

    def _list_files(self, table: Table, days: Sequence[date]) -> list[DataFile]:
        return [file for file in self._snapshot.list_files(table) if file.partition["day"] in days]

    def _group_files(self, table: Table, days: Sequence[date]) -> list[list[DataFile]]:
        files = self._list_files(table, days)
        return plan_tasks(self._spark, files, [file.size for file in files])


def _count_log_rejects(files: Sequence[DataFile]) -> Counter[date]:
    rows = read_data_files(REJECTS, files, ["day", "source"])
    counts = pc.value_counts(rows["day"].filter(pc.equal(rows["source"], "log")))
    return Counter({entry["values"]: entry["counts"] for entry in counts.to_pylist()})


def _sum_score_moments(
    objectives: Sequence[str], files: Sequence[DataFile]
) -> list[tuple[str, date, np.ndarray]]:
    """Return the count, sum and sum of squares of asinh(score) in each batch of the files."""
    results = []
    for file in files:
        for rows in iter_data_file(EVENTS, file, ["scores"]):
            for objective in objectives:
                lists = pc.map_lookup(rows["scores"], pa.scalar(objective), "first")
                scores = pc.list_flatten(lists).to_numpy().astype(np.float32)
                values = np.arcsinh(scores[np.isfinite(scores)]).astype(np.float64)
                sums = np.array([len(values), values.sum(), values @ values])
                results.append((objective, file.partition["day"], sums))
    return results
