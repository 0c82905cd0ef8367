"""Preparing Spark DataFrames, from Delta tables or a notebook, for the Arrow parser."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import DataType

from etl.engine.connectors import to_spark_path
from etl.ingest.columns import ArrowColumn
from etl.ingest.fields import FieldResolver
from etl.ingest.files import parse_partition_values
from etl.ingest.parser import RowParser
from etl.ingest.planning import (
    DeltaInput,
    create_input_parser,
    require_columns,
    require_mapped_columns,
)
from etl.ingest.sources import ColumnSelector
from etl.ingest.statistics import InputStatistics
from etl.ingest.time_inference import infer_pattern
from etl.settings import InputSettings
from safro.errors import LogFormatError

_SAMPLE_ROWS = 1000


def load_delta_input(spark: SparkSession, delta_input: DeltaInput) -> tuple[DataFrame, RowParser]:
    """Return the used columns of a Delta table's live rows, and the parser for them."""
    frame = read_delta_table(spark, delta_input.location, delta_input.file_locations)
    return _adapt_frame(frame, delta_input.parser)


def prepare_frame(
    frame: DataFrame, input_name: str, settings: InputSettings, timezone: str
) -> tuple[DataFrame, RowParser]:
    """Return the used columns of `frame`, and the parser for them.

    Raises:
        LogFormatError: A required column is missing, or the times are ambiguous.
    """
    return _adapt_frame(frame, create_input_parser(input_name, settings, timezone))


def read_delta_table(
    spark: SparkSession, location: str, file_locations: Sequence[str]
) -> DataFrame:
    """Return a table's live rows; only those in `file_locations`, unless that is empty."""
    frame = spark.read.format("delta").load(to_spark_path(location))
    if not file_locations:
        return frame
    # The partition values let Delta skip files, and the names select within a partition.
    partitions = [parse_partition_values(file) for file in file_locations]
    for field in frame.schema:
        values = {partition.get(field.name) for partition in partitions}
        if None not in values:
            literals = [F.lit(value).try_cast(field.dataType) for value in values]
            frame = frame.where(frame[f"`{field.name}`"].isin(literals))
    names = [file.rpartition("/")[2] for file in file_locations]
    return frame.where(F.substring_index(F.input_file_name(), "/", -1).isin(names))


def select_used_columns(frame: DataFrame, select_columns: ColumnSelector) -> DataFrame:
    """Return the top-level columns of `frame` that `select_columns` needs."""
    indices = sorted({path[0] for path in select_columns(_convert_schema(frame))}) or [0]
    by_position = frame.toDF(*(f"_{index}" for index in range(len(frame.columns))))
    return by_position.select(*(F.col(f"_{i}").alias(frame.columns[i]) for i in indices))


def _convert_schema(frame: DataFrame) -> pa.Schema:
    return pa.schema([(field.name, _convert_type(field.dataType)) for field in frame.schema])


def _convert_type(dtype: DataType) -> pa.DataType:
    try:
        return to_arrow_type(dtype, timezone="UTC")
    except PySparkException:  # an unused column may have a type that Arrow lacks
        return pa.null()


def _adapt_frame(frame: DataFrame, parser: RowParser) -> tuple[DataFrame, RowParser]:
    root = ArrowColumn(pa.nulls(0, pa.struct(_convert_schema(frame))))
    fields = FieldResolver([root], parser.mapping, parser.source_name)
    source_paths = fields.list_paths()
    frame = select_used_columns(frame, parser.find_used_paths)
    sample = _parse_sample(frame.limit(_SAMPLE_ROWS), parser)
    if sample.row_count:
        require_columns(parser, sample.resolved_names, source_paths)
        require_mapped_columns(parser, sample.resolved_names, source_paths)
    if (
        sample.rejected["unreadable_time"] * 100 > sample.row_count
        and not parser.time_format.pattern
    ):
        # The first rows may share one date, so the pattern is inferred from a random sample.
        sample = _parse_sample(frame.orderBy(F.rand(0)).limit(10 * _SAMPLE_ROWS), parser)
        time_format = parser.time_format
        pattern = infer_pattern(sample.time_samples.values(), time_format.timezone, sample.section)
        parser = replace(parser, time_format=replace(time_format, inferred_pattern=pattern))
    return frame, parser


def _parse_sample(frame: DataFrame, parser: RowParser) -> InputStatistics:
    totals = InputStatistics(parser.input_type.section, parser.source_name)
    for batch in parser.parse_table(frame.toArrow()):
        totals.update(batch.statistics[batch.input_name])
    if totals.error:
        raise LogFormatError(totals.error)
    return totals
