"""Running Python functions as Spark tasks, with `mapInArrow`.

Only the DataFrame API is used, so a Spark Connect session works too. A task may be retried or run
twice: it must have no effect except to write new, uniquely named files.
"""

import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from safro.errors import InputError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

# Uncompressed Arrow bytes per task. A kernel's peak memory is several times its input.
MAX_TASK_BYTES = 96 << 20
_MIN_TASK_BYTES = 4 << 20  # below this, another task costs more than it saves
_MAX_CORE_COUNT = 1 << 16

type Batches = Iterable[pa.RecordBatch]


@dataclass(frozen=True)
class Stage[Value]:
    """A DataFrame, and the kernel that one `mapInArrow` will apply to each of its partitions.

    `map` and `flat_map` extend the kernel, so their values stay in one Python worker.
    """

    frame: DataFrame
    kernel: Callable[[Batches], Iterable[Value]]
    task_count: int | None = None  # None if Spark chooses it

    @staticmethod
    def from_items[Item](spark: SparkSession, items: Sequence[Item]) -> Stage[Item]:
        """Return a stage with one task for each of `items`, which describe work and are small."""
        task_count = max(len(items), 1)
        return Stage(
            spark.range(0, len(items), 1, task_count),
            lambda batches: [items[index] for b in batches for index in b["id"].to_pylist()],
            task_count,
        )

    @staticmethod
    def from_frame(frame: DataFrame) -> Stage[Batches]:
        """Return a stage whose one value per task is the rows of a partition of `frame`."""
        return Stage(frame, lambda batches: [batches])

    def map[Result](self, function: Callable[[Value], Result]) -> Stage[Result]:
        """Return the stage of `function` of each value."""
        return self.flat_map(lambda value: [function(value)])

    def flat_map[Result](self, function: Callable[[Value], Iterable[Result]]) -> Stage[Result]:
        """Return the stage of everything that `function` yields for each value."""
        return self.map_tasks(lambda values: (r for value in values for r in function(value)))

    def map_tasks[Result](
        self, function: Callable[[Iterable[Value]], Iterable[Result]]
    ) -> Stage[Result]:
        """Return the stage of everything that `function` yields for all values of a task."""
        kernel = self.kernel
        return Stage(self.frame, lambda batches: function(kernel(batches)), self.task_count)

    def catch_input_errors(self) -> Stage[Value | InputError]:
        """Return an InputError as a value: Spark would retry the task and then lose its type."""
        kernel = self.kernel

        def run_kernel(batches: Batches) -> Iterator[Value | InputError]:
            try:
                yield from kernel(batches)
            except InputError as error:
                yield error

        return Stage(self.frame, run_kernel, self.task_count)

    def to_frame(self: Stage[pa.RecordBatch], schema: str) -> DataFrame:
        """Return the batches as a DataFrame with the DDL `schema`."""
        kernel = self.kernel
        return self.frame.mapInArrow(lambda batches: iter(kernel(batches)), schema)

    def collect(self) -> list[Value]:
        """Run the stage, and return its values in task order. Raise a task's InputError."""
        rows = self.catch_input_errors().map(_pickle_value).to_frame("value binary").collect()
        values = [pickle.loads(row.value) for row in rows]
        for value in values:
            if isinstance(value, InputError):
                raise value
        return values


def run_tasks[Item, Result](
    spark: SparkSession, function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `function(item)` for each of `items`, in order, computed by one Spark task each."""
    return Stage.from_items(spark, items).map(function).collect() if items else []


def count_tasks(spark: SparkSession, byte_count: float) -> int:
    """Return how many tasks should share `byte_count` uncompressed bytes.

    No task gets more than MAX_TASK_BYTES, and all cores are used unless the input is tiny.
    """
    if byte_count <= _MIN_TASK_BYTES:
        return 1
    core_count = int(spark.conf.get("spark.default.parallelism", None) or _count_cores(spark))
    wave_count = math.ceil(byte_count / MAX_TASK_BYTES / core_count)
    return min(wave_count * core_count, math.ceil(byte_count / _MIN_TASK_BYTES))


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


def _count_cores(spark: SparkSession) -> int:
    """A range has one partition per core, and `tail` computes only the last."""
    (last,) = spark.range(_MAX_CORE_COUNT).selectExpr("spark_partition_id()").tail(1)
    return last[0] + 1


def _pickle_value(value: object) -> pa.RecordBatch:
    return pa.record_batch({"value": [pickle.dumps(value)]})
