"""Running Python functions as Spark tasks, and shuffling Arrow tables between them.

Spark schedules the tasks and moves opaque Arrow IPC messages, so the JVM never decodes a row.
A task may be retried or run twice: it must have no effect except to write new, uniquely named
files (see `etl.tables.data_files`), and only the result of one attempt is returned.
"""

import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from etl.arrays import hash_strings, split_by_code
from safro.errors import InputError

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import DataFrame, SparkSession

# Uncompressed Arrow bytes per task. A kernel's peak memory is several times its input.
MAX_TASK_BYTES = 96 << 20
_MIN_TASK_BYTES = 4 << 20  # below this, another task costs more than it saves

type NamedTables = Iterable[tuple[str, pa.Table]]
type ShuffleSource = Callable[[], NamedTables]


class UpstreamShuffle(NamedTuple):
    """A shuffle by another key, whose partitions `transform` turns into a later shuffle's input."""

    sources: Sequence[ShuffleSource]
    key: str
    partition_count: int
    transform: Callable[[dict[str, pa.Table]], NamedTables]


def count_tasks(spark: SparkSession, byte_count: float) -> int:
    """Return how many tasks should share `byte_count` uncompressed bytes.

    No task gets more than MAX_TASK_BYTES, and all cores are used unless the input is tiny.
    """
    core_count = spark.sparkContext.defaultParallelism
    wave_count = math.ceil(byte_count / MAX_TASK_BYTES / core_count)
    return max(1, min(wave_count * core_count, math.ceil(byte_count / _MIN_TASK_BYTES)))


def group_items[Item](
    items: Sequence[Item], sizes: Sequence[float], group_count: int
) -> list[list[Item]]:
    """Return `items` as at most `group_count` consecutive groups of similar total size."""
    group_size, offset = max(sum(sizes), 1) / group_count, 0.0
    groups: dict[int, list[Item]] = defaultdict(list)
    for item, size in zip(items, sizes, strict=True):
        groups[min(int((offset + size / 2) / group_size), group_count - 1)].append(item)
        offset += size
    return list(groups.values())


def plan_tasks[Item](
    spark: SparkSession, items: Sequence[Item], byte_counts: Sequence[float]
) -> list[list[Item]]:
    """Return `items` in one group per task, given the uncompressed size of each."""
    return group_items(items, byte_counts, count_tasks(spark, sum(byte_counts)))


def run_tasks[Item, Result](
    spark: SparkSession, function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `function(item)` for each of `items`, in order, computed by one Spark task each.

    An InputError that `function` raises is raised again on the driver.
    """
    if not items:
        return []
    tasks = spark.sparkContext.parallelize(items, len(items))
    return _collect_results(tasks.map(partial(_call_function, function)))


def run_partition_tasks[Result](
    frame: DataFrame, function: Callable[[Iterable[pa.RecordBatch]], Result]
) -> list[Result]:
    """Return `function` of the Arrow batches of each partition of `frame`, in order."""

    def run_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch([[pickle.dumps(function(batches))]], ["result"])

    results = frame.mapInArrow(run_partition, "result binary").collect()
    return [pickle.loads(row.result) for row in results]


def shuffle_tables[Result](
    spark: SparkSession,
    sources: Sequence[ShuffleSource],
    key: str | Mapping[str, str],
    partition_count: int,
    reduce: Callable[[dict[str, pa.Table]], Result],
    upstream: UpstreamShuffle | None = None,
) -> list[Result]:
    """Shuffle named tables by the column `key`, and return `reduce` of each non-empty partition.

    Args:
        spark: The session that runs the tasks.
        sources: One map task each. It yields (name, table) pairs of up to some tens of MB each.
            All tables of one name have the same schema, which includes `key`.
        key: A string column, which is hashed, or an integer one, taken modulo `partition_count`.
            A mapping gives each table name its own column.
        partition_count: The number of reduce tasks; see `count_tasks`.
        reduce: Takes a partition's rows by name, in no defined order. A name with no rows in
            the partition is absent. An InputError that it raises is raised again on the driver.
        upstream: Yields more (name, table) pairs, within the same Spark job.
    """
    inputs = [_run_sources(spark, sources)] if sources else []
    if upstream and upstream.sources:
        pairs = _run_sources(spark, upstream.sources)
        partitions = _partition_tables([pairs], upstream.key, upstream.partition_count)
        inputs.append(partitions.flatMap(upstream.transform))
    if not inputs:
        return []
    partitions = _partition_tables(inputs, key, partition_count)
    return _collect_results(partitions.map(partial(_call_function, reduce)))


def _run_sources(spark: SparkSession, sources: Sequence[ShuffleSource]) -> RDD[Any]:
    return spark.sparkContext.parallelize(sources, len(sources)).flatMap(lambda source: source())


def _partition_tables(
    inputs: Sequence[RDD[Any]], key: str | Mapping[str, str], partition_count: int
) -> RDD[Any]:
    """Return the tables by name of each non-empty partition, from RDDs of (name, table) pairs."""

    def encode_pair(pair: tuple[str, pa.Table]) -> Iterator[tuple[int, tuple[str, bytes]]]:
        name, rows = pair
        column = key if isinstance(key, str) else key[name]
        for index, message in encode_partitions(rows, column, partition_count):
            yield index, (name, message)

    def decode_pairs(pairs: Iterable[tuple[int, tuple[str, bytes]]]) -> Iterator[dict[str, Any]]:
        if tables := decode_partition(value for _, value in pairs):
            yield tables

    messages, *others = (pairs.flatMap(encode_pair) for pairs in inputs)
    for other in others:
        messages = messages.union(other)
    return messages.partitionBy(partition_count, int).mapPartitions(decode_pairs)


def encode_partitions(
    rows: pa.Table, key: str, partition_count: int
) -> Iterator[tuple[int, bytes]]:
    """Yield the index of each partition of `rows` by `key`, and its rows in Arrow IPC format."""
    parts: Iterable[tuple[int, pa.Table]] = [(0, rows)] if rows.num_rows else []
    if partition_count > 1:
        column = rows[key]
        hashes = column.to_numpy() if pa.types.is_integer(column.type) else hash_strings(column)
        parts = split_by_code(rows, hashes % partition_count)
    for index, part in parts:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, part.schema) as writer:
            writer.write_table(part)
        yield index, sink.getvalue().to_pybytes()


def decode_partition(messages: Iterable[tuple[str, bytes]]) -> dict[str, pa.Table]:
    """Return the concatenation, by name, of the tables that `encode_partitions` serialised."""
    parts = defaultdict(list)
    for name, message in messages:
        parts[name].append(pa.ipc.open_stream(message).read_all())
    return {name: pa.concat_tables(tables) for name, tables in parts.items()}


def _call_function[Item, Result](
    function: Callable[[Item], Result], item: Item
) -> Result | InputError:
    """Return an InputError as a value: Spark would retry the task and then lose its type."""
    try:
        return function(item)
    except InputError as error:
        return error


def _collect_results(results: RDD[Any]) -> list[Any]:
    collected = results.collect()
    for result in collected:
        if isinstance(result, InputError):
            raise result
    return collected
