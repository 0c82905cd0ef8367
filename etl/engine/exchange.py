"""Shuffling Arrow tables between stages with `repartitionById`, and merging results by key.

A shuffled row holds one table's rows for one partition, as an Arrow IPC stream. The JVM then moves
a few large values, where it would otherwise convert every field twice.
"""

import pickle
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import pyarrow as pa

from etl.arrays import hash_strings, split_by_code
from etl.engine.tasks import Batches, Stage
from safro.errors import InputError

type NamedTable = tuple[str, pa.Table]
type Tables = Mapping[str, pa.Table]

_MESSAGE_DDL = "partition int, name string, message binary"


@dataclass(frozen=True)
class Exchange:
    """The tables that one shuffle carries, and the column that partitions them.

    A string `key` is hashed, and an integer is taken modulo the number of partitions. A mapping
    gives each table its own column.
    """

    schemas: Mapping[str, pa.Schema]
    key: str | Mapping[str, str]

    def shuffle(self, sources: Sequence[Stage[NamedTable]], partition_count: int) -> Stage[Tables]:
        """Return the stage of each non-empty partition: all its tables, in no defined row order.

        `sources` yield tables of up to some tens of MB. See `count_tasks` for `partition_count`.
        """
        stages = [
            s.flat_map(lambda pair: self._encode_table(*pair, partition_count)) for s in sources
        ]
        if partition_count == 1 and [stage.task_count for stage in stages] == [1]:
            return stages[0].map_tasks(self._decode_partition)  # all rows are in one task already
        frames = (stage.to_frame(_MESSAGE_DDL) for stage in stages)
        messages = reduce(lambda left, right: left.union(right), frames)
        partitions = messages.repartitionById(partition_count, "partition")
        return Stage(partitions, self._decode_partition, partition_count)

    def _encode_table(self, name: str, rows: pa.Table, partition_count: int) -> Batches:
        schema = self.schemas[name]
        if (rows := rows.select(schema.names)).schema != schema:
            raise TypeError(f"The exchange declares {name} as {schema}, but got {rows.schema}.")
        parts: Iterable[tuple[int, pa.Table]] = [(0, rows)] if rows.num_rows else []
        if partition_count > 1:
            keys = rows[self.key if isinstance(self.key, str) else self.key[name]]
            hashes = keys.to_numpy() if pa.types.is_integer(keys.type) else hash_strings(keys)
            parts = split_by_code(rows, hashes % partition_count)
        sink, indices, offsets = pa.BufferOutputStream(), [], [0]
        for index, part in parts:
            with pa.ipc.new_stream(sink, schema) as writer:
                writer.write_table(part)
            indices.append(index)
            offsets.append(sink.tell())
        if indices:
            buffers = [None, pa.array(offsets, pa.int32()).buffers()[1], sink.getvalue()]
            messages = pa.Array.from_buffers(pa.binary(), len(indices), buffers)
            columns = [pa.array(indices, pa.int32()), [name] * len(indices), messages]
            yield pa.record_batch(columns, ["partition", "name", "message"])

    def _decode_partition(self, batches: Batches) -> Iterator[Tables]:
        parts = defaultdict(list)
        for batch in batches:
            for name, message in zip(batch["name"].to_pylist(), batch["message"], strict=True):
                parts[name].append(pa.ipc.open_stream(message.as_buffer()).read_all())
        if parts:
            yield {
                name: pa.concat_tables(parts.pop(name, None) or [schema.empty_table()])
                for name, schema in self.schemas.items()
            }


_RESULT_SCHEMA = pa.schema({"key": pa.string(), "task": pa.int32(), "pair": pa.large_binary()})


def reduce_by_key[Key, Value, Result](
    stage: Stage[tuple[Key, Value]],
    merge: Callable[[Key, Iterator[Value]], Result],
    partition_count: int | None = None,
) -> dict[Key, Result]:
    """Return `merge` of the values of each key, in task order, computed on the executors.

    Keys are told apart by their `str`. A task's InputError is raised. By default there are as many
    merging tasks as `stage` has.
    """

    def pack_pairs(pairs: Iterable[tuple[Key, Value] | InputError]) -> Iterator[NamedTable]:
        from pyspark import TaskContext

        rows = [
            {
                "key": "" if isinstance(pair, InputError) else str(pair[0]),
                "task": TaskContext.get().partitionId(),  # type: ignore[union-attr]
                "pair": zlib.compress(pickle.dumps(pair), 1),
            }
            for pair in pairs
        ]
        yield "results", pa.Table.from_pylist(rows, _RESULT_SCHEMA)

    def merge_pairs(tables: Tables) -> Iterator[tuple[Key, Result]]:
        groups = defaultdict(list)
        for row in tables["results"].sort_by("task").to_pylist():
            groups[row["key"]].append(row["pair"])
        for _, group in sorted(groups.items()):
            pairs = (pickle.loads(zlib.decompress(pair)) for pair in group)
            if isinstance(first := next(pairs), InputError):
                raise first
            values = (value for part in ([first], pairs) for _, value in part)
            yield first[0], merge(first[0], values)

    packed = stage.catch_input_errors().map_tasks(pack_pairs)
    exchange = Exchange({"results": _RESULT_SCHEMA}, "key")
    partitions = exchange.shuffle([packed], partition_count or stage.task_count or 1)
    return dict(partitions.flat_map(merge_pairs).collect())


def reduce_values[Value, Result](
    stage: Stage[Value], merge: Callable[[Iterator[Value]], Result]
) -> Result:
    """Return `merge` of all values of `stage`, computed on an executor if there are any."""
    results = reduce_by_key(stage.map(lambda value: (0, value)), lambda _, v: merge(v), 1)
    return results[0] if results else merge(iter(()))
