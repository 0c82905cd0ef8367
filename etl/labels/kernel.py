"""The label rules that depend on one user's rows only, vectorised over many users."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.arrays import combine_chunks, encode_values, mark_run_starts, sort_by_group, to_integers
from etl.days import SECOND_US, to_day_number
from etl.labels.baselines import DAYS_PER_USER, compute_user_baselines
from etl.labels.relatedness.rule import Relatedness
from etl.labels.requests import (
    REQUEST_COLUMNS,
    RequestIndex,
    fill_search_ids,
    find_requests,
    select_request_rows,
    sort_requests,
)
from etl.labels.searches import compare_texts, mark_keystrokes, mark_repeats
from etl.labels.window import LabelWindow
from etl.schemas import EVENTS, SEARCHES
from etl.settings import LabelSettings

_COPIED_COLUMNS = (*REQUEST_COLUMNS, "day", "context")  # from a search's first request
# The kernel's input tables by name, with the columns that it reads.
KERNEL_COLUMNS = {
    "events": (*_COPIED_COLUMNS, "row_hash"),  # from one hour before window.events_from
    "searches": (*_COPIED_COLUMNS, "last_ts"),  # stored, from window.searches_from
    "history": ("user_id", "ts", "day"),  # stored searches before those
    "activity": ("user_id", "day"),
}


class RowOutcome(IntEnum):
    """What became of a row of `events`. The rows of one request share an outcome."""

    SEARCH = 0
    KEYSTROKE = 1
    REPEAT = 2
    CONFLICT = 3  # assigned by `etl.jobs.label.relabel`
    WAITING = 4  # its day is after `through`


class KernelResult(NamedTuple):
    """The searches of some users, and what became of each of their events.

    `partial_labels` has one row per search from `window.labels_from` on, with the columns of
    `searches` and: gap_s, own_baseline_s, reformulated, quick_switch, returned, automated,
    normalized_query and next_query; and, on the first search of each user-day only, searches,
    follow_ups and log_gap_sum.
    """

    partial_labels: pa.Table | None  # None if there is no search
    requests: RequestIndex
    outcomes: np.ndarray  # [events] RowOutcome


@dataclass(frozen=True)
class LabelKernel:
    """Finds searches and computes their labels, except for what depends on other users."""

    settings: LabelSettings
    relatedness: Relatedness
    window: LabelWindow

    def label_users(self, tables: Mapping[str, pa.Table]) -> KernelResult:
        """Return the result for `tables`, which hold all rows of their users.

        See KERNEL_COLUMNS for the names and columns. A table may be absent.
        """
        no_rows = pa.unify_schemas([EVENTS.arrow_schema, SEARCHES.arrow_schema]).empty_table()
        inputs = {name: tables.get(name, no_rows) for name in KERNEL_COLUMNS}
        users = _encode_users(inputs)
        events, stored = inputs["events"], inputs["searches"]
        requests = find_requests(events, users["events"])
        searches, outcomes = self._find_searches(
            _build_request_timeline(events, users["events"], requests),
            _build_stored_timeline(stored, users["searches"], first_row=events.num_rows),
        )
        is_labelled = searches["day"].to_numpy() >= to_day_number(self.window.labels_from)
        if not is_labelled.any():
            return KernelResult(None, requests, outcomes[requests.row_requests])

        columns = list(_COPIED_COLUMNS)
        first_requests = pa.concat_tables([events.select(columns), stored.select(columns)])
        partial_labels = first_requests.take(searches["row"].to_numpy()[is_labelled])
        partial_labels = partial_labels.set_column(
            columns.index("search_id"), "search_id", fill_search_ids(partial_labels)
        )
        labels = self._label_searches(searches, is_labelled, inputs, users).filter(is_labelled)
        for name, column in zip(labels.column_names, labels.columns, strict=True):
            partial_labels = partial_labels.append_column(name, column)
        # The search after a labelled one is labelled too, so it is the next row.
        has_no_gap = labels["gap_s"].is_null().to_numpy()
        next_rows = pa.array(np.arange(len(labels)) + 1, mask=has_no_gap)
        next_queries = partial_labels["query"].take(next_rows)
        partial_labels = partial_labels.append_column("next_query", next_queries)
        return KernelResult(partial_labels, requests, outcomes[requests.row_requests])

    def _find_searches(self, requests: pa.Table, stored: pa.Table) -> tuple[pa.Table, np.ndarray]:
        """Return the timeline of searches, and the RowOutcome of each of the `requests`."""
        days = requests["day"].to_numpy()
        is_waiting = days > to_day_number(self.window.through)
        # A request from before the window is read only to absorb its later rows.
        outcomes = np.where(is_waiting, RowOutcome.WAITING, RowOutcome.REPEAT).astype(np.int8)
        requests = requests.filter(~is_waiting & (days >= to_day_number(self.window.events_from)))
        users, times_us = _get_arrays(requests, "user", "us")
        is_keystroke = mark_keystrokes(
            users, times_us, _get_texts(requests), self.settings.keystroke_s
        )
        outcomes[requests["request"].to_numpy()[is_keystroke]] = RowOutcome.KEYSTROKE

        timeline = requests.filter(~is_keystroke)
        if stored.num_rows:  # each user's stored searches precede their requests
            timeline = pa.concat_tables([stored, timeline])
            timeline = timeline.take(np.argsort(timeline["user"].to_numpy(), kind="stable"))
        users, times_us, last_us = _get_arrays(timeline, "user", "us", "last_us")
        is_repeat = mark_repeats(
            users, times_us, last_us, _get_texts(timeline), self.settings.repeat_s
        )
        searches = timeline.drop_columns("last_us").filter(~is_repeat)
        first_requests = searches["request"].to_numpy()
        outcomes[first_requests[first_requests >= 0]] = RowOutcome.SEARCH
        ends_us = np.maximum.reduceat(last_us, np.flatnonzero(~is_repeat))
        return searches.append_column("last_us", pa.array(ends_us)), outcomes

    def _label_searches(
        self,
        searches: pa.Table,
        is_labelled: np.ndarray,
        inputs: Mapping[str, pa.Table],
        users: Mapping[str, np.ndarray],
    ) -> pa.Table:
        """Return the computed columns of the partial labels, valid where `is_labelled`."""
        search_users, times_us, last_us = _get_arrays(searches, "user", "us", "last_us")
        user_days = search_users * DAYS_PER_USER + searches["day"].to_numpy()
        # After a user's last search, the difference of the keys is close to DAYS_PER_USER.
        days_to_next = np.diff(user_days, append=user_days[-1] + DAYS_PER_USER)
        gaps_us = np.diff(times_us, append=times_us[-1])
        is_quick = times_us + gaps_us - last_us <= round(self.settings.reformulation_s * SECOND_US)
        reformulated, quick_switch = self._classify_follow_ups(
            _get_texts(searches), is_quick & is_labelled & (days_to_next < DAYS_PER_USER // 2)
        )

        starts_day = mark_run_starts(user_days)
        day_starts, day_indices = np.flatnonzero(starts_day), np.cumsum(starts_day) - 1
        search_counts = np.diff(day_starts, append=len(user_days)).astype(np.int32)
        is_same_day = days_to_next == 0
        follow_ups = np.add.reduceat(reformulated & is_same_day, day_starts, dtype=np.int32)
        log_gap_sums = np.add.reduceat(np.log1p(gaps_us * is_same_day / SECOND_US), day_starts)
        baselines_s = np.full(len(day_starts), np.nan)
        baselines_s[is_labelled[day_starts]] = compute_user_baselines(
            *_prepend_history(user_days, times_us, inputs["history"], users["history"]),
            user_days[starts_day & is_labelled],
            self.settings,
        )
        activity_days = users["activity"] * DAYS_PER_USER + to_integers(inputs["activity"]["day"])
        returned = self._mark_returns(user_days[day_starts], activity_days)
        return pa.table(
            {
                "normalized_query": searches["text"],
                "last_ts": pa.array(last_us, SEARCHES.arrow_schema.field("last_ts").type),
                "gap_s": pa.array(gaps_us / SECOND_US, mask=days_to_next > self.settings.gap_days),
                "own_baseline_s": pa.array(baselines_s[day_indices], from_pandas=True),
                "reformulated": reformulated,
                "quick_switch": quick_switch,
                "returned": returned[day_indices],
                "automated": search_counts[day_indices] > self.settings.automated_searches,
                "searches": pa.array(search_counts[day_indices], mask=~starts_day),
                "follow_ups": pa.array(follow_ups[day_indices], mask=~starts_day),
                "log_gap_sum": pa.array(log_gap_sums[day_indices], mask=~starts_day),
            }
        )

    def _classify_follow_ups(
        self, texts: pa.Array, has_quick_next: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `reformulated` and `quick_switch`, each bool [searches]."""
        indices = np.flatnonzero(has_quick_next)
        indices = indices[~compare_texts(texts, indices, indices + 1)]
        reformulated, quick_switch = np.zeros((2, len(texts)), dtype=bool)
        reformulated[indices] = self.relatedness.mark_related(
            texts.take(indices), texts.take(indices + 1)
        )
        quick_switch[indices] = ~reformulated[indices]
        return reformulated, quick_switch

    def _mark_returns(self, search_days: np.ndarray, activity_days: np.ndarray) -> np.ndarray:
        """Return whether each user-day key has a later search or activity within retention_days."""
        active_days = np.sort(
            np.concatenate([search_days, activity_days, [np.iinfo(np.int64).max]])
        )
        next_days = active_days[np.searchsorted(active_days, search_days, side="right")]
        return next_days <= search_days + self.settings.retention_days


def _encode_users(tables: Mapping[str, pa.Table]) -> dict[str, np.ndarray]:
    """Return integer codes of each table's `user_id`, which agree across the tables."""
    chunks = [chunk for rows in tables.values() for chunk in rows["user_id"].chunks]
    codes = encode_values(pa.chunked_array(chunks, pa.string()))
    offsets = np.cumsum([rows.num_rows for rows in tables.values()])
    return dict(zip(tables, np.split(codes, offsets[:-1]), strict=True))


def _build_request_timeline(
    events: pa.Table, users: np.ndarray, requests: RequestIndex
) -> pa.Table:
    """Return one row per request, in order. `row` indexes `events`, and `request` `requests`."""
    rows, event_times_us = requests.first_rows, to_integers(events["ts"])
    times_us = event_times_us[rows]
    # A request's earliest rows may differ in context. Later ones may arrive in another run.
    is_eligible = events["context"].is_valid().to_numpy() & (
        event_times_us == times_us[requests.row_requests]
    )
    context_rows = select_request_rows(events, is_eligible, requests.row_requests, len(rows))
    return pa.table(
        {
            "user": users[rows],
            "us": times_us,
            "last_us": times_us,
            "day": to_integers(events["day"])[rows],
            "text": requests.texts,
            "row": np.where(context_rows < 0, rows, context_rows),
            "request": np.arange(len(rows)),
        }
    )


def _build_stored_timeline(searches: pa.Table, users: np.ndarray, first_row: int) -> pa.Table:
    """Return stored `searches` in the form of a request timeline, with `row` from `first_row`."""
    rows, _, texts = sort_requests(searches, users)
    return pa.table(
        {
            "user": users[rows],
            "us": to_integers(searches["ts"])[rows],
            "last_us": to_integers(searches["last_ts"])[rows],
            "day": to_integers(searches["day"])[rows],
            "text": texts.take(rows),
            "row": rows + first_row,
            "request": np.full(len(rows), -1),
        }
    )


def _prepend_history(
    user_days: np.ndarray, times_us: np.ndarray, history: pa.Table, history_users: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the user-day keys and times of the searches and of `history`, by user and time."""
    if not history.num_rows:
        return user_days, times_us
    user_days = np.append(user_days, history_users * DAYS_PER_USER + to_integers(history["day"]))
    times_us = np.append(times_us, to_integers(history["ts"]))
    order = sort_by_group(user_days // DAYS_PER_USER, times_us)
    return user_days[order], times_us[order]


def _get_arrays(timeline: pa.Table, *names: str) -> list[np.ndarray]:
    return [timeline[name].to_numpy() for name in names]


def _get_texts(timeline: pa.Table) -> pa.Array:
    return combine_chunks(timeline["text"])
