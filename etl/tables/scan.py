"""Reading a table in a Spark job: as a DataFrame, or on a hot path as Arrow tables."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from etl.engine.tasks import Stage, plan_tasks
from etl.schemas import Table
from etl.tables.data_files import COMPRESSION_RATIO, iter_data_file, merge_batches
from etl.tables.snapshot import LakeSnapshot
from safro.lake import storage
from safro.lake.delta_files import DataFile, find_equal_version

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


def read_table(spark: SparkSession, snapshot: LakeSnapshot, table: Table) -> DataFrame:
    """Return the published rows of `table`, read by delta-spark."""
    from etl.engine.connectors import to_spark_path

    location, version = storage.join_path(snapshot.lake, table.name), snapshot.versions[table.name]
    reader = spark.read.format("delta").option("versionAsOf", find_equal_version(location, version))
    return reader.load(to_spark_path(location))


def distribute_files(spark: SparkSession, files: Sequence[DataFile]) -> Stage[list[DataFile]]:
    """Return a stage whose tasks each get some of `files`."""
    sizes = [COMPRESSION_RATIO * file.size for file in files]
    return Stage.from_items(spark, plan_tasks(spark, files, sizes))


def scan_files(
    spark: SparkSession, table: Table, files: Sequence[DataFile], columns: Sequence[str]
) -> Stage[pa.Table]:
    """Return the stage of `columns` of `files`, some tens of MB at a time."""

    def read_files(group: Sequence[DataFile]) -> Iterator[pa.Table]:
        return merge_batches(r for file in group for r in iter_data_file(table, file, columns))

    return distribute_files(spark, files).flat_map(read_files)
