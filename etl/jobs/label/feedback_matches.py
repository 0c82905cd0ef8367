"""The feedback match rate: how many rows of `feedback` can be attributed to a request."""

from collections import Counter
from collections.abc import Sequence
from datetime import date, timedelta
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from etl.engine.tasks import NamedTables, count_tasks, group_items, shuffle_tables
from etl.feedback import find_matched_feedback, get_max_attribution_lag
from etl.labels.requests import REQUEST_COLUMNS, find_requests
from etl.schemas import EVENTS, FEEDBACK, TABLES
from etl.tables.commits import select_days
from etl.tables.data_files import iter_data_file
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_COLUMNS = {
    EVENTS.name: (*REQUEST_COLUMNS, "item_ids"),
    FEEDBACK.name: ("search_id", "item_id", "user_id", "ts", "day"),
}


def count_matched_feedback(
    spark: SparkSession,
    feedback_files: Sequence[DataFile],
    event_files: Sequence[DataFile],
    window_s: float,
) -> Counter[date | None]:
    """Return, by day, how many rows of `feedback_files` match a request in `event_files`.

    Only the events within the attribution window `window_s` of the feedback's days are read.
    """
    if not feedback_files:
        return Counter()
    event_files = select_matchable_events(feedback_files, event_files, window_s)
    items = [(EVENTS.name, file) for file in event_files]
    items += [(FEEDBACK.name, file) for file in feedback_files]
    sizes = [max(file.size, 128 * file.rows) for _, file in items]
    task_count = count_tasks(spark, sum(sizes))
    sources = [partial(_read_files, task) for task in group_items(items, sizes, task_count)]
    count_matches = partial(_count_matches, window_s)
    return sum(shuffle_tables(spark, sources, "search_id", task_count, count_matches), Counter())


def select_matchable_events(
    feedback_files: Sequence[DataFile], event_files: Sequence[DataFile], window_s: float
) -> list[DataFile]:
    """Return the `event_files` whose requests a row of `feedback_files` may match."""
    days = {file.partition["day"] for file in feedback_files}
    if not days:
        return []
    if None in days:
        return list(event_files)
    first_day = min(days) - get_max_attribution_lag(window_s)
    return select_days(event_files, first_day, max(days) + timedelta(days=1))


def _read_files(files: Sequence[tuple[str, DataFile]]) -> NamedTables:
    for name, file in files:
        for rows in iter_data_file(TABLES[name], file, _COLUMNS[name]):
            yield name, rows.filter(rows["search_id"].is_valid())


def _count_matches(window_s: float, tables: dict[str, pa.Table]) -> Counter[date | None]:
    if len(tables) < len(_COLUMNS):
        return Counter()
    events, feedback = tables[EVENTS.name], tables[FEEDBACK.name]
    row_requests = find_requests(events).row_requests
    is_matched = find_matched_feedback(feedback, events, row_requests, window_s)
    counts = feedback["day"].filter(is_matched).value_counts().to_pylist()
    return Counter({entry["values"]: entry["counts"] for entry in counts})
