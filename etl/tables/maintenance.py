"""Restoring and compacting a Delta table with delta-spark."""

from collections.abc import Iterable
from datetime import date

from delta import DeltaTable
from pyspark.sql import SparkSession

from etl.engine.session import to_spark_path
from safro.lake.delta_files import read_commit_times


def restore_table(spark: SparkSession, location: str, version: int) -> int:
    """Revert the commits after `version`, which a crashed run left. Return the new version."""
    DeltaTable.forPath(spark, to_spark_path(location)).restoreToVersion(version)
    return max(read_commit_times(location))


def compact_table(
    spark: SparkSession, location: str, days: Iterable[date | None], max_file_bytes: int
) -> int:
    """Merge the small files of each of `days`, up to `max_file_bytes`. Return the new version."""
    spark.conf.set("spark.databricks.delta.optimize.maxFileSize", str(max_file_bytes))
    conditions = ["day IS NULL" if day is None else f"day = DATE '{day}'" for day in days]
    table = DeltaTable.forPath(spark, to_spark_path(location))
    table.optimize().where(" OR ".join(conditions)).executeCompaction()
    return max(read_commit_times(location))
