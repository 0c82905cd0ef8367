"""The feedback match rate: how many rows of `feedback` can be attributed to a request."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from etl.engine.exchange import Exchange, NamedTable, Tables, reduce_values
from etl.engine.tasks import Stage, count_tasks
from etl.feedback import find_matched_feedback, get_max_attribution_lag
from etl.labels.requests import REQUEST_COLUMNS, find_requests
from etl.schemas import EVENTS, FEEDBACK, TABLES
from etl.tables.data_files import select_schema
from etl.tables.scan import scan_files
from etl.tables.snapshot import select_days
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
    files = {EVENTS.name: event_files, FEEDBACK.name: feedback_files}
    searches = shuffle_by_search(spark, files, _COLUMNS)
    return reduce_values(searches.map(partial(_count_matches, window_s)), _sum_counters)


def shuffle_by_search(
    spark: SparkSession,
    files: Mapping[str, Sequence[DataFile]],
    columns: Mapping[str, Sequence[str]],
) -> Stage[Tables]:
    """Shuffle the `columns` of `files`, both by table name, by `search_id` where there is one."""

    def scan_table(name: str) -> Stage[NamedTable]:
        batches = scan_files(spark, TABLES[name], files[name], columns[name])
        return batches.map(lambda rows: (name, rows.filter(rows["search_id"].is_valid())))

    exchange = Exchange({n: select_schema(TABLES[n], columns[n]) for n in files}, "search_id")
    sizes = (max(file.size, 128 * file.rows) for file in chain.from_iterable(files.values()))
    return exchange.shuffle(list(map(scan_table, files)), count_tasks(spark, sum(sizes)))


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


def _sum_counters(counters: Iterable[Counter[date | None]]) -> Counter[date | None]:
    return sum(counters, Counter())


def _count_matches(window_s: float, tables: Tables) -> Counter[date | None]:
    if not all(rows.num_rows for rows in tables.values()):
        return Counter()
    events, feedback = tables[EVENTS.name], tables[FEEDBACK.name]
    row_requests = find_requests(events).row_requests
    is_matched = find_matched_feedback(feedback, events, row_requests, window_s)
    counts = feedback["day"].filter(is_matched).value_counts().to_pylist()
    return Counter({entry["values"]: entry["counts"] for entry in counts})
