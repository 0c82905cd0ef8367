"""Building days of `examples` from `events`, with one shuffle from days to shards.

A map task matches a day's events and feedback to its labelled searches, using their keys only,
and streams the rows to their shards. A reduce task packs and writes its shards.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from etl.arrays import split_by_code
from etl.engine.exchange import Exchange, Tables
from etl.engine.tasks import Stage, count_tasks, group_items
from etl.feedback.amounts import VALUE_SCHEMA
from etl.feedback.rules import FeedbackRules
from etl.jobs.examples.day_inputs import SEARCH_SCHEMA, EventKeys, LabelInputs, find_searches
from etl.jobs.examples.packing import SEARCH_INDEX, pack_examples
from etl.labels.requests import fill_search_ids, find_requests
from etl.schemas import EVENTS, EXAMPLES, FEEDBACK
from etl.tables.data_files import DataFileWriter, iter_data_file
from etl.tables.staged_results import read_staged_results
from safro.fusion import Fusion
from safro.fusion_settings import FusionSettings
from safro.lake.delta_files import DataFile
from safro.lake.example_records import Exclusion
from safro.lake.example_shards import get_first_shard, get_shard_day
from safro.lake.manifest import WeightOrders

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_SHARD, _TASK = "shard", "task"
_ROUTING_FIELDS = [(SEARCH_INDEX, pa.int64()), (_SHARD, pa.int64()), (_TASK, pa.int64())]
_SCHEMAS = {
    "searches": SEARCH_SCHEMA,
    "events": EVENTS.arrow_schema,
    "feedback": VALUE_SCHEMA,
}
_BY_SHARD = Exchange({n: pa.schema([*s, *_ROUTING_FIELDS]) for n, s in _SCHEMAS.items()}, _TASK)


@dataclass(frozen=True)
class DayBuild:
    """The inputs of one day."""

    labels: LabelInputs
    event_files: Sequence[DataFile]  # of the day, and of the next, where a request may continue
    byte_count: int  # an estimate of the day's events in memory
    shard_count: int


@dataclass(frozen=True)
class BuildOptions:
    """What all days of one build share."""

    fusion: FusionSettings
    feedback: FeedbackRules
    feedback_names: Collection[str]  # the objectives that have feedback on any day
    feedback_locations: Sequence[str]  # see `stage_attributed_feedback`
    weight_orders: WeightOrders


@dataclass(frozen=True)
class BuiltShard:
    """The result of one shard."""

    day: date
    files: list[DataFile]
    exclusions: tuple[Exclusion, ...]


def build_days(
    spark: SparkSession, days: Sequence[DayBuild], options: BuildOptions, writer: DataFileWriter
) -> list[BuiltShard]:
    """Stage the examples of `days`, and return the result of each shard that has searches."""
    if not days:
        return []
    task_count = count_tasks(spark, sum(day.byte_count for day in days))
    shard_sizes = {
        get_first_shard(day.labels.day) + index: day.byte_count / day.shard_count
        for day in days
        for index in range(day.shard_count)
    }
    groups = group_items(list(shard_sizes), list(shard_sizes.values()), task_count)
    shard_tasks: dict[date, list[int]] = defaultdict(list)
    for task, shards in enumerate(groups):
        for shard in shards:
            shard_tasks[get_shard_day(shard)].append(task)
    routes = [(day, np.array(shard_tasks[day.labels.day])) for day in days]
    tasks = Stage.from_items(spark, group_items(routes, [d.byte_count for d in days], task_count))
    tables = tasks.flat_map(iter).flat_map(lambda route: _route_day(*route, options))
    write_shards = partial(_write_shards, options=options, writer=writer)
    return _BY_SHARD.shuffle([tables], len(groups)).flat_map(write_shards).collect()


def _route_day(
    day: DayBuild, shard_tasks: np.ndarray, options: BuildOptions
) -> Iterator[tuple[str, pa.Table]]:
    """Yield the day's searches, events and feedback, with the columns _ROUTING_FIELDS."""
    searches = day.labels.read_searches()
    shards = (searches["key_hash"].to_numpy() % np.uint64(day.shard_count)).astype(np.int64)

    def route_rows(rows: pa.Table, search_index: np.ndarray) -> pa.Table:
        if not (keep := search_index >= 0).all():
            rows, search_index = rows.filter(keep), search_index[keep]
        row_shards = shards[search_index]
        columns = (
            search_index,
            get_first_shard(day.labels.day) + row_shards,
            shard_tasks[row_shards],
        )
        for field, values in zip(_ROUTING_FIELDS, columns, strict=True):
            rows = rows.append_column(pa.field(*field), pa.array(values))
        return rows

    yield "searches", route_rows(searches, np.arange(searches.num_rows))

    event_keys = EventKeys.read_files(day.event_files)
    index = find_requests(event_keys.keys)
    requests = event_keys.keys.take(index.first_rows)
    labelled_keys = requests.drop_columns("search_id").append_column(
        "search_id", fill_search_ids(requests)
    )
    request_searches = find_searches(labelled_keys, searches)
    row_searches = request_searches[index.row_requests][event_keys.row_keys]
    offset = 0
    for file in day.event_files:
        file_searches, offset = row_searches[offset : offset + file.rows], offset + file.rows
        for rows in iter_data_file(EVENTS, file) if (file_searches >= 0).any() else ():
            batch_searches, file_searches = np.split(file_searches, [rows.num_rows])
            yield "events", route_rows(rows, batch_searches)

    if (values := read_staged_results(options.feedback_locations, day.labels.day)) is not None:
        yield (
            "feedback",
            route_rows(values.select(VALUE_SCHEMA.names), find_searches(values, searches)),
        )


def _write_shards(
    tables: Tables, options: BuildOptions, writer: DataFileWriter
) -> list[BuiltShard]:
    """Pack and stage the shards that `_route_day` sent to one reduce task."""
    by_shard = {
        name: dict(split_by_code(rows, rows[_SHARD].to_numpy())) for name, rows in tables.items()
    }
    results = []
    for shard, searches in by_shard["searches"].items():
        searches = searches.sort_by(SEARCH_INDEX)
        inputs = []
        for table in (EVENTS, FEEDBACK):
            rows = by_shard[table.name].get(shard, tables[table.name].slice(0, 0))
            indices = np.searchsorted(searches[SEARCH_INDEX], rows[SEARCH_INDEX])
            inputs.append(rows.drop_columns(SEARCH_INDEX).append_column(SEARCH_INDEX, [indices]))
        events, feedback = inputs
        day = searches["day"][0].as_py()
        mature = [
            n for n in options.feedback_names if day <= options.feedback.get_last_mature_day(n)
        ]
        examples, exclusions = pack_examples(
            searches,
            events,
            feedback,
            Fusion(options.fusion),
            options.feedback,
            mature,
            options.weight_orders,
        )
        files = writer.write_rows(EXAMPLES, examples)
        results.append(BuiltShard(day, files, exclusions))
    return results
