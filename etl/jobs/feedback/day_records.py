"""Keeping `Manifest.feedback_days` current, by joining only the days whose inputs changed."""

from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import date, timedelta
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import to_integers
from etl.days import to_day_number
from etl.engine.exchange import reduce_by_key
from etl.feedback.amounts import find_item_firsts
from etl.feedback.attribution import MatchOutcome, encode_ids
from etl.feedback.join import (
    EVENT_COLUMNS,
    LISTING_COLUMNS,
    hash_feedback_rows,
    join_feedback,
    list_feedback_names,
)
from etl.feedback.rules import FeedbackRules
from etl.jobs.feedback.shuffle import select_matchable_events, shuffle_by_search
from etl.schemas import EVENTS, FEEDBACK
from etl.tables.snapshot import select_days
from safro.digest import digest_values
from safro.lake.delta_files import DataFile
from safro.lake.feedback_records import AmountCounts, FeedbackDay, ObjectiveDay
from safro.lake.manifest import Manifest

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_RECORD_VERSION = 1  # increment it when the same inputs give another record


def update_feedback_days(
    open_spark: Callable[[], SparkSession],
    manifest: Manifest,
    feedback_files: Sequence[DataFile],
    event_files: Sequence[DataFile],
    rules: FeedbackRules,
) -> Manifest:
    """Return `manifest` with a current record of each day of `feedback_files`.

    The files are all those of the tables that `manifest` describes. Spark starts only if a record
    is out of date.
    """
    sources = {
        day: _digest_inputs(manifest, day, rules)
        for day in {file.partition["day"] for file in feedback_files}
    }
    records = {day: manifest.get_feedback_day(day) for day in sources}
    if outdated := {day for day, source in sources.items() if records[day].source != source}:
        files = [file for file in feedback_files if file.partition["day"] in outdated]
        nearby_files = select_matchable_events(files, event_files, rules)
        if timed := outdated - {None}:  # an item's earlier values tell whether a new one differs
            earlier = select_days(feedback_files, min(timed) - rules.max_lag, max(timed))
            files += [file for file in earlier if file.partition["day"] not in outdated]
        partitions = shuffle_by_search(
            open_spark(), files, (nearby_files, (*EVENT_COLUMNS, *LISTING_COLUMNS))
        )
        parts = partitions.flat_map(lambda tables: summarize_feedback(*tables, outdated, rules))
        for day, record in reduce_by_key(parts, lambda _, r: sum(r, FeedbackDay()), 1).items():
            records[day] = record.model_copy(update={"source": sources[day]})
    feedback_days = {str(day): records[day] for day in sorted(records, key=str)}
    return manifest.with_changes(feedback_days=feedback_days)


def summarize_feedback(
    feedback: pa.Table, events: pa.Table, days: Collection[date | None], rules: FeedbackRules
) -> Iterator[tuple[date | None, FeedbackDay]]:
    """Yield the record of each of `days` that has rows in `feedback`; see `join_feedback`."""
    join = join_feedback(feedback, events, rules)
    row_days, is_matched = to_integers(feedback["day"]), join.outcomes == MatchOutcome.MATCHED
    request_days = join.requests["day"].take(pa.array(join.request_index, mask=~is_matched))
    # Sums of 32-bit hashes cannot overflow, so they do not depend on the partitioning.
    hashes = pa.table({"day": request_days, "hash": hash_feedback_rows(feedback) % 2**32 + 1})
    lags = np.maximum(row_days - to_integers(request_days), 0)
    objectives = {
        name: _group_value_rows(join.values.filter(pc.field("objective") == name))
        for name in list_feedback_names([feedback])
    }
    for day in set(feedback["day"].unique().to_pylist()).intersection(days):
        is_on_day = row_days == (to_day_number(day) if day else -1)
        sums = hashes.filter(is_on_day & is_matched).group_by("day").aggregate([("hash", "sum")])
        record = FeedbackDay(
            rows=int(is_on_day.sum()),
            matched_rows=int((is_on_day & is_matched).sum()),
            request_day_hashes={row["day"]: row["hash_sum"] for row in sums.to_pylist()},
        )
        for name in list_feedback_names([feedback.filter(is_on_day)]):
            outcome_rows, firsts, differing = objectives[name]
            matched_rows = outcome_rows[MatchOutcome.MATCHED]
            lag_counts = np.bincount(lags[matched_rows[is_on_day[matched_rows]]] if day else [])
            record.objectives[name] = ObjectiveDay(
                outcomes={k.name.lower(): is_on_day[v].sum() for k, v in outcome_rows.items()},
                lag_counts=dict(enumerate(lag_counts)),
                amounts=AmountCounts(
                    items=is_on_day[firsts].sum(), ambiguous_items=is_on_day[differing].sum()
                ),
            )
        yield day, record


class _ValueRows(NamedTuple):
    """Indices in `feedback` of the rows that have a value of one objective."""

    by_outcome: dict[MatchOutcome, np.ndarray]
    first: np.ndarray  # see `find_item_firsts`
    differing: np.ndarray


def _group_value_rows(values: pa.Table) -> _ValueRows:
    rows, outcomes = values["row"].to_numpy(), values["outcome"].to_numpy()
    by_outcome = {outcome: rows[outcomes == outcome] for outcome in MatchOutcome}
    matched = values.filter(outcomes == MatchOutcome.MATCHED)
    items = matched["request_index"].to_numpy() * len(matched) + encode_ids(matched["item_id"])
    amounts, times_us = matched["amount"].to_numpy(), matched["time_us"].to_numpy()
    first, differing = find_item_firsts(items, amounts, times_us)
    matched_rows = by_outcome[MatchOutcome.MATCHED]
    return _ValueRows(by_outcome, matched_rows[first], matched_rows[differing])


def _digest_inputs(manifest: Manifest, day: date | None, rules: FeedbackRules) -> str:
    revisions: object
    if day is None:  # any request may take feedback that has no time
        revisions = (
            manifest.get_day_revision(FEEDBACK.name, None),
            manifest.day_revisions.get(EVENTS.name),
        )
    else:
        revisions = [
            manifest.list_day_revisions(name, day - rules.max_lag, day + timedelta(days=lead))
            for name, lead in ((FEEDBACK.name, 0), (EVENTS.name, 1))
        ]
    return digest_values(_RECORD_VERSION, rules.default_window_s, rules.custom_windows_s, revisions)
