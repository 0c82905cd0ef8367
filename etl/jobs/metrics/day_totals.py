"""Per-day totals that the manifest lacks. They are cached, so a night reads only changed days."""

from collections import Counter
from collections.abc import Sequence
from datetime import date

from pydantic import BaseModel, TypeAdapter, ValidationError
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from etl.schemas import EVENTS, REJECTS, Table
from etl.tables.scan import read_table
from etl.tables.snapshot import LakeSnapshot
from safro.digest import digest_values
from safro.lake import storage
from safro.lake.delta_files import DataFile

_MAX_FLOAT32 = 3.4e38
_CACHE_VERSION = 1  # increment it when the definition of a total changes


class DayTotals(BaseModel):
    """One day's totals."""

    rejected_rows: int = 0  # of the log
    score_moments: dict[str, list[float]] = {}  # count, sum and sum of squares of asinh(score)


_CACHE = TypeAdapter(dict[str, DayTotals])  # by the digest of a day's inputs


class DayTotalsReader:
    """Reads the totals of `snapshot`, given the scores' names."""

    def __init__(
        self, spark: SparkSession, snapshot: LakeSnapshot, objectives: Sequence[str]
    ) -> None:
        self._spark, self._snapshot = spark, snapshot
        self._objectives = objectives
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
        files = self._list_files(EVENTS, [day]) + self._list_files(REJECTS, [day])
        names = sorted(file.location.rpartition("/")[2] for file in files)
        return digest_values(_CACHE_VERSION, day, self._objectives, names)

    def _compute_totals(self, days: Sequence[date]) -> dict[date, DayTotals]:
        rejected, moments = Counter[date](), {}
        if self._list_files(REJECTS, days):
            rejects = self._read_days(REJECTS, days).where(F.col("source") == "log")
            rejected.update(dict(rejects.groupBy("day").count().collect()))
        if days and self._objectives:
            moments = _sum_score_moments(self._read_days(EVENTS, days))
        return {
            day: DayTotals(
                rejected_rows=rejected[day],
                score_moments={
                    name: moments.get((name, day), [0, 0, 0]) for name in self._objectives
                },
            )
            for day in days
        }

    def _list_files(self, table: Table, days: Sequence[date]) -> list[DataFile]:
        return [file for file in self._snapshot.list_files(table) if file.partition["day"] in days]

    def _read_days(self, table: Table, days: Sequence[date]) -> DataFrame:
        return read_table(self._spark, self._snapshot, table).where(F.col("day").isin(list(days)))


def _sum_score_moments(events: DataFrame) -> dict[tuple[str, date], list[float]]:
    """Return the count, sum and sum of squares of finite asinh(score), by objective and day."""
    scores = events.select("day", F.explode("scores").alias("objective", "scores"))
    scores = scores.select("objective", "day", F.explode("scores").alias("score"))
    value = F.asinh("score")
    finite = scores.where(F.abs("score") <= _MAX_FLOAT32)  # Spark orders NaN above every number
    moments = finite.groupBy("objective", "day").agg(
        F.count("*"), F.sum(value), F.sum(value * value)
    )
    return {(objective, day): sums for objective, day, *sums in moments.collect()}
