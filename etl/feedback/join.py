"""Joining rows of `feedback` to rows of `events`, which gives each value a request or a miss."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks, flatten_numbers, to_integers
from etl.days import SECOND_US
from etl.feedback.amounts import to_amounts
from etl.feedback.attribution import MatchOutcome, attribute_feedback, locate_items
from etl.feedback.rules import FeedbackRules
from etl.labels.requests import REQUEST_COLUMNS, find_requests

EVENT_COLUMNS = (*REQUEST_COLUMNS, "day")
LISTING_COLUMNS = ("item_ids", "positions")  # of `events`


@dataclass(frozen=True)
class FeedbackJoin:
    """The result of `join_feedback`.

    `values` has a row for each row of `feedback` and objective with a non-zero amount. It has
    VALUE_SCHEMA, and the `row` in `feedback`, its `request_index`, and the value's `outcome`.
    """

    requests: pa.Table  # the first event of each request, without its candidates
    row_requests: np.ndarray  # [event rows] indices into `requests`
    request_index: np.ndarray  # [feedback rows] see Attribution
    outcomes: np.ndarray  # [feedback rows] MatchOutcome, in the longest window
    values: pa.Table

    @property
    def matched_values(self) -> pa.Table:
        """The `values` that count."""
        return self.values.filter(pc.field("outcome") == int(MatchOutcome.MATCHED))


def join_feedback(feedback: pa.Table, events: pa.Table, rules: FeedbackRules) -> FeedbackJoin:
    """Attribute `feedback` among the requests of `events`, which has all rows of their search ids.

    `events` has EVENT_COLUMNS. If it has LISTING_COLUMNS, a row's item must have been shown too,
    unless its request shows no item.
    """
    index = find_requests(events)
    scalars = [field.name for field in events.schema if not pa.types.is_nested(field.type)]
    requests = events.select(scalars).take(index.first_rows)
    request_index, outcomes = attribute_feedback(feedback, requests, rules.max_window_s)
    if "item_ids" in events.column_names:
        rows = np.flatnonzero(outcomes == MatchOutcome.MATCHED)
        row_items = (request_index[rows], feedback["item_id"].take(rows))
        is_hidden = _mark_hidden_items(events, index.row_requests, row_items)
        outcomes[rows[is_hidden]] = MatchOutcome.ITEM_NOT_SHOWN

    times_us = to_integers(feedback["ts"])
    delays_us = times_us - np.append(to_integers(requests["ts"]), 0)[request_index]
    parts = []
    for name in list_feedback_names([feedback]) or [""]:
        amounts = to_amounts(pc.map_lookup(feedback["feedback"], name, "first").to_numpy())
        rows = np.flatnonzero(amounts)
        is_late = delays_us[rows] > rules.get_window_s(name) * SECOND_US
        is_late &= outcomes[rows] == MatchOutcome.MATCHED
        columns = {
            "objective": pa.repeat(name, len(rows)),
            "item_id": feedback["item_id"].take(rows),
            "event_id": feedback["event_id"].take(rows),
            "time_us": times_us[rows],
            "amount": amounts[rows],
            "row": rows,
            "request_index": request_index[rows],
            "outcome": np.where(is_late, MatchOutcome.OUTSIDE_WINDOW, outcomes[rows]),
        }
        parts.append(pa.table(columns))
    return FeedbackJoin(
        requests, index.row_requests, request_index, outcomes, pa.concat_tables(parts)
    )


def list_feedback_names(tables: Iterable[pa.Table]) -> list[str]:
    """Return the sorted keys of the `feedback` column of `tables`."""
    keys = (combine_chunks(rows["feedback"]).keys.unique() for rows in tables)
    return sorted({name for values in keys for name in values.to_pylist()})


def hash_feedback_rows(feedback: pa.Table) -> np.ndarray:
    """Return an int64 [rows] that identifies each row by its `row_hash` and `ts`."""
    return to_integers(feedback["row_hash"]) + to_integers(feedback["ts"])


def _mark_hidden_items(
    events: pa.Table, row_requests: np.ndarray, rows: tuple[np.ndarray, pa.ChunkedArray]
) -> np.ndarray:
    """Return whether each of `rows`, (request indices, item ids), names an item not shown."""
    is_joined = np.isin(row_requests, rows[0])
    events = events.select(LISTING_COLUMNS).filter(is_joined)
    lengths = pc.list_value_length(events["item_ids"]).fill_null(0).to_numpy()
    is_shown = ~np.isnan(flatten_numbers(events["positions"], lengths))
    shown_requests = np.repeat(row_requests[is_joined], lengths)[is_shown]
    shown_items = combine_chunks(pc.list_flatten(events["item_ids"])).filter(is_shown)
    return (locate_items((shown_requests, shown_items), rows) < 0) & np.isin(
        rows[0], shown_requests
    )
