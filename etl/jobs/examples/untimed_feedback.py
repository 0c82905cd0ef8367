"""Feedback with no time, which may belong to a request of any day."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from etl.arrays import combine_chunks, to_integers
from etl.engine.exchange import Tables, reduce_values
from etl.feedback import AMBIGUOUS, attribute_feedback
from etl.jobs.label.feedback_matches import shuffle_by_search
from etl.labels.requests import REQUEST_COLUMNS, find_requests
from etl.schemas import EVENTS, FEEDBACK
from etl.tables.staged_results import write_staged_results
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_COLUMNS = {
    EVENTS.name: [*REQUEST_COLUMNS, "day"],
    FEEDBACK.name: ["search_id", "user_id", "ts", "row_hash", "feedback"],
}


@dataclass(frozen=True)
class UntimedFeedback:
    """Where the rows belong."""

    day_hashes: Counter[date]  # a hash of the rows attributed to each day's requests
    day_names: set[tuple[date, str]]  # the feedback columns of those rows
    ambiguous: list[str]  # staged results: `row_hash` of the rows that fit several requests


def locate_untimed_feedback(
    spark: SparkSession,
    lake: str,
    feedback_files: Sequence[DataFile],
    event_files: Sequence[DataFile],
) -> UntimedFeedback:
    """Attribute the rows of `feedback_files` among all requests, in one shuffle by `search_id`."""
    if not feedback_files:
        return _merge_results([])
    files = {FEEDBACK.name: feedback_files, EVENTS.name: event_files}
    searches = shuffle_by_search(spark, files, _COLUMNS)
    return reduce_values(searches.map(partial(_attribute_partition, lake)), _merge_results)


def _merge_results(parts: Iterable[UntimedFeedback]) -> UntimedFeedback:
    merged = UntimedFeedback(Counter(), set(), [])
    for part in parts:
        merged.day_hashes.update(part.day_hashes)
        merged.day_names.update(part.day_names)
        merged.ambiguous.extend(part.ambiguous)
    return merged


def _attribute_partition(lake: str, tables: Tables) -> UntimedFeedback:
    feedback, events = tables[FEEDBACK.name], tables[EVENTS.name]
    if not (feedback.num_rows and events.num_rows):
        return _merge_results([])
    requests = events.take(find_requests(events).first_rows)
    indices = attribute_feedback(feedback, requests, window_s=0)
    row_hashes, is_matched = to_integers(feedback["row_hash"]), indices >= 0
    # Sums of 32-bit hashes cannot overflow, so they do not depend on the partitioning.
    matched = pa.table(
        {"day": requests["day"].take(indices[is_matched]), "hash": row_hashes[is_matched] % 2**32}
    )
    sums = matched.group_by("day").aggregate([("hash", "sum")]).to_pydict()
    day_hashes = Counter(dict(zip(sums["day"], sums["hash_sum"], strict=True)))
    maps = combine_chunks(feedback["feedback"].filter(is_matched))
    entry_rows = np.repeat(np.arange(len(maps)), np.diff(maps.offsets))
    names = pa.table({"day": matched["day"].take(entry_rows), "name": maps.keys})
    pairs = names.group_by(["day", "name"]).aggregate([]).to_pylist()
    day_names = {(pair["day"], pair["name"]) for pair in pairs}
    ambiguous = feedback.select(["row_hash"]).filter(indices == AMBIGUOUS)
    locations = [write_staged_results(lake, {None: ambiguous})] if ambiguous.num_rows else []
    return UntimedFeedback(day_hashes, day_names, locations)
