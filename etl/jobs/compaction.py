"""Merging the small files of a day, with Delta's OPTIMIZE."""

from collections import Counter
from collections.abc import Iterable
from datetime import date
from typing import TYPE_CHECKING

from etl.schemas import Table
from etl.tables.snapshot import LakeSnapshot

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# A task reads whole files and holds several times their size, so compaction keeps them small.
_COMPACTED_FILE_BYTES = 16 << 20
_SMALL_FILE_BYTES = _COMPACTED_FILE_BYTES // 4


def find_fragmented_days(snapshot: LakeSnapshot, table: Table, min_files: int) -> list[date | None]:
    """Return the days with several small files; none if merging saves fewer than `min_files`."""
    if table.partitions != ("day",):  # the order of `examples` matters
        return []
    files = snapshot.list_files(table)
    counts = Counter(file.partition["day"] for file in files if file.size < _SMALL_FILE_BYTES)
    if counts.total() - len(counts) < min_files:
        return []
    return [day for day, file_count in counts.items() if file_count > 1]


def compact_days(spark: SparkSession, location: str, days: Iterable[date | None]) -> None:
    """Merge the small files of each of `days` in the table at `location`."""
    from etl.engine.connectors import to_spark_path

    spark.conf.set("spark.databricks.delta.optimize.maxFileSize", str(_COMPACTED_FILE_BYTES))
    conditions = ["day IS NULL" if day is None else f"day = DATE '{day}'" for day in days]
    path = to_spark_path(location).replace("`", "``")
    # SQL, because DeltaTable.optimize needs a plug-in on a Spark Connect server.
    spark.sql(f"OPTIMIZE delta.`{path}` WHERE {' OR '.join(conditions)}").collect()
