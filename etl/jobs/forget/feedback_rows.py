"""Finding the feedback that joins a forgotten user's request, though it need not name the user."""

from collections.abc import Sequence
from datetime import date
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import to_integers
from etl.feedback.attribution import MatchOutcome, attribute_feedback, encode_ids
from etl.feedback.join import EVENT_COLUMNS, hash_feedback_rows
from etl.feedback.rules import FeedbackRules
from etl.jobs.feedback.shuffle import select_matchable_events, shuffle_by_search
from etl.jobs.forget.denylist import Denylist
from etl.labels.requests import find_requests
from etl.schemas import FEEDBACK, Table
from etl.tables.staging import TableRows
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_REQUEST_COLUMNS = ["search_id", "user_id", "ts"]


class ForgottenFeedback(NamedTuple):
    """Rows of `feedback` to drop."""

    row_hashes: np.ndarray  # see `hash_feedback_rows`
    days: set[date | None]

    def drop_rows(self, table: Table, rows: pa.Table) -> TableRows:
        """Yield `table` with its `rows`, less these if it is `feedback`."""
        if table == FEEDBACK:
            rows = rows.filter(~np.isin(hash_feedback_rows(rows), self.row_hashes))
        yield table, rows


def find_forgotten_feedback(
    spark: SparkSession,
    denylist: Denylist,
    feedback_files: Sequence[DataFile],
    event_files: Sequence[DataFile],
    rules: FeedbackRules,
) -> ForgottenFeedback:
    """Return the rows of `feedback_files` that `mark_forgotten_feedback` selects."""
    if not (denylist and feedback_files):
        return ForgottenFeedback(np.empty(0, np.int64), set())

    def select_rows(tables: tuple[pa.Table, pa.Table]) -> pa.Table:
        is_forgotten = mark_forgotten_feedback(*tables, denylist, rules.max_window_s)
        return tables[0].select(["row_hash", "ts", "day"]).filter(is_forgotten)

    event_scan = select_matchable_events(feedback_files, event_files, rules), EVENT_COLUMNS
    rows = pa.concat_tables(
        shuffle_by_search(spark, feedback_files, event_scan).map(select_rows).collect()
    )
    return ForgottenFeedback(hash_feedback_rows(rows), set(rows["day"].unique().to_pylist()))


def mark_forgotten_feedback(
    feedback: pa.Table, events: pa.Table, denylist: Denylist, window_s: float
) -> np.ndarray:
    """Return bool [feedback rows]: whether a row belongs to a request that `denylist` holds.

    Those requests compete for each row with the other users' `events`. Where no such event has
    the row's `search_id`, a row that names no user belongs to them whatever its time.
    """
    if not (forgotten := denylist.list_requests(feedback["search_id"])).num_rows:
        return np.zeros(feedback.num_rows, bool)
    has_id = pc.is_in(pc.ascii_lower(events["search_id"]), pc.ascii_lower(forgotten["search_id"]))
    events = events.filter(has_id)
    events = events.filter(~denylist.match_users(events["user_id"]))
    others = events.take(find_requests(events).first_rows)

    ids = encode_ids(*(rows["search_id"] for rows in (others, forgotten, feedback)))
    other_ids, forgotten_ids, row_ids = np.split(ids, np.cumsum([len(others), len(forgotten)]))
    is_reassigned = forgotten["replaced"].to_numpy() & np.isin(
        forgotten_ids + len(ids) * to_integers(forgotten["day"]),
        other_ids + len(ids) * to_integers(others["day"]),
    )
    # The empty id is nobody's, and loses a tie in time.
    forgotten = forgotten.append_column("user_id", pa.repeat("", len(forgotten))).filter(
        ~is_reassigned
    )
    requests = pa.concat_tables(rows.select(_REQUEST_COLUMNS) for rows in (others, forgotten))
    request_index, outcomes = attribute_feedback(feedback, requests, window_s)
    could_join = feedback["user_id"].is_null().to_numpy() | (outcomes == MatchOutcome.AMBIGUOUS)
    is_unshared = could_join & ~np.isin(row_ids, other_ids)
    return (request_index >= len(others)) & ((outcomes == MatchOutcome.MATCHED) | is_unshared)
