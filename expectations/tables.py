"""Running the built-in suites on staged data files, or on the DataFrame of a Delta table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
from great_expectations.core import ExpectationValidationResult
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type

from etl.engine.tasks import Stage, count_tasks, plan_tasks, run_tasks
from etl.schemas import Table
from etl.tables.data_files import COMPRESSION_RATIO, merge_named_batches, read_data_files
from expectations.batches import BatchValidator, Metrics
from expectations.gate import QualityGate
from expectations.suites import ExpectedTotals, build_table_suite
from safro.lake.delta_files import DataFile, read_footer

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

# A Python worker takes as long to import Great Expectations as to validate some hundreds of MB. So
# the driver validates small inputs: files batch by batch, and a DataFrame as one batch.
MAX_DRIVER_FILE_BYTES, MAX_DRIVER_FRAME_BYTES = 384 << 20, 96 << 20
_MAX_ROW_BYTES = 512  # without its arrays, roughly
_TASK_SIZE_FACTOR = 16  # tasks that read files hold one batch at a time, and can be few and large


class TableFiles(NamedTuple):
    """Data files of one table, and what their rows should add up to."""

    table: Table
    files: Sequence[DataFile]
    expected: ExpectedTotals


def validate_files(gate: QualityGate, spark: SparkSession, inputs: Sequence[TableFiles]) -> None:
    """Run each table's suite on its files, in at most one Spark job. A batch holds whole files."""
    validators = {
        table.name: BatchValidator(build_table_suite(table, expected))
        for table, _, expected in inputs
    }
    metrics = _compute_file_metrics(spark, validators, inputs)
    for table, files, _ in inputs:
        column_types = _read_column_types(table, files[0]) if files else table.columns
        outcomes = validators[table.name].evaluate_metrics(metrics[table.name], column_types)
        gate.add_results(table.name, table.name, outcomes)


def validate_frame(source: TableFiles, rows: DataFrame) -> list[ExpectationValidationResult]:
    """Return the suite's results on `rows`, the content of the files. Equal keys meet in a batch.

    Candidates are most of a table's bytes, and the JVM converts them several times as slowly as
    Arrow reads them, so the expectations about them read the files.
    """
    table, files, expected = source
    suite, spark = build_table_suite(table, expected), rows.sparkSession
    arrays = {name for name, kind in table.columns.items() if kind == "binary" or "<" in kind}
    validator = BatchValidator(suite, arrays.isdisjoint)
    # A table of an earlier release lacks the newer columns until it is next written.
    column_types = table.columns | dict(rows.dtypes)
    rows = conform_frame(table, rows).select(*validator.columns)
    byte_count = sum(min(COMPRESSION_RATIO * f.size, _MAX_ROW_BYTES * f.rows) for f in files)
    if byte_count <= MAX_DRIVER_FRAME_BYTES:
        metrics = [validator.compute_metrics(rows.toArrow())]
    else:
        rows = rows.repartition(count_tasks(spark, byte_count), *table.key)
        metrics = Stage.from_frame(rows).flat_map(partial(_compute_partition, validator)).collect()
    results = validator.evaluate_metrics(metrics, column_types)

    validator = BatchValidator(suite, lambda columns: not arrays.isdisjoint(columns))
    if validator.columns:
        metrics = _compute_file_metrics(spark, {table.name: validator}, [source])[table.name]
        results += validator.evaluate_metrics(metrics, column_types)
    return results


def filter_days(rows: DataFrame, first_day: date) -> DataFrame:
    """Return the rows from `first_day` on, and those with no day."""
    if first_day == date.min or "day" not in rows.columns:
        return rows
    return rows.where(F.col("day").isNull() | (F.col("day") >= first_day))


def conform_frame(table: Table, rows: DataFrame) -> DataFrame:
    """Return the columns of `table`: null where `rows` lacks one, or has another type."""
    stored_types = dict(rows.dtypes)
    return rows.select(
        *(
            name if stored_types.get(name) == kind else F.lit(None).cast(kind).alias(name)
            for name, kind in table.columns.items()
        )
    )


def _compute_file_metrics(
    spark: SparkSession, validators: Mapping[str, BatchValidator], inputs: Sequence[TableFiles]
) -> dict[str, list[Metrics]]:
    """Return the metrics of each batch of the files, by table name."""

    def compute_metrics(group: Sequence[tuple[Table, DataFile]]) -> list[tuple[str, Metrics]]:
        batches = (
            (table.name, read_data_files(table, [file], validators[table.name].columns))
            for table, file in group
        )
        return [
            (name, validators[name].compute_metrics(rows))
            for name, rows in merge_named_batches(batches)
        ]

    items = [(table, file) for table, files, _ in inputs for file in files]
    sizes = [COMPRESSION_RATIO * file.size for _, file in items]
    if sum(sizes) <= MAX_DRIVER_FILE_BYTES:
        results = [compute_metrics(items)]
    else:
        tasks = plan_tasks(spark, items, [size / _TASK_SIZE_FACTOR for size in sizes])
        results = run_tasks(spark, compute_metrics, tasks)
    metrics = defaultdict(list)
    for name, batch_metrics in chain.from_iterable(results):
        metrics[name].append(batch_metrics)
    return metrics


def _compute_partition(
    validator: BatchValidator, batches: Iterable[pa.RecordBatch]
) -> Iterator[Metrics]:
    if batches := list(batches):
        yield validator.compute_metrics(pa.Table.from_batches(batches))


def _read_column_types(table: Table, file: DataFile) -> dict[str, str]:
    """Return the Spark SQL types in the footer of `file`, and those of the partition columns."""
    schema = read_footer(file.location).schema.to_arrow_schema()
    types = {field.name: from_arrow_type(field.type).simpleString() for field in schema}
    return types | {name: table.columns[name] for name in file.partition}
