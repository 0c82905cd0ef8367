"""The amounts of shown candidates, from the log's own columns and from the `feedback` table."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import encode_values, flatten_numbers
from etl.feedback.amounts import ItemValues, aggregate_amounts, find_item_firsts, to_amounts
from etl.feedback.attribution import encode_ids, locate_items
from etl.feedback.rules import FeedbackRules
from etl.jobs.examples.candidates import Candidates
from safro.lake.feedback_records import AmountCounts


class Amounts(NamedTuple):
    """The result of `compute_amounts`. Both are 0 where there is no feedback."""

    by_candidate: np.ndarray  # float32 [candidates, names]
    by_request: np.ndarray  # float64 [requests, names]


def compute_amounts(
    events: pa.Table,
    candidates: Candidates,
    values: pa.Table,
    names: Sequence[str],
    rules: FeedbackRules,
) -> Amounts:
    """Return the amounts of the objectives `names` for the `candidates` of `events`.

    `values` have VALUE_SCHEMA and a `request_index`. One counts if its item was shown. If its
    request shows no item, as in a log with no results, it counts in the request's total only.
    """
    items, item_requests = _locate_values(candidates, values)
    columns = values["amount"].to_numpy(), values["time_us"].to_numpy()
    has_event_id = values["event_id"].is_valid().to_numpy()
    separate = ItemValues(
        items, *columns, np.where(has_event_id, encode_values(values["event_id"]), -1)
    )
    amounts = np.zeros((len(item_requests), len(names)), np.float32)
    totals = np.zeros((candidates.request_count, len(names)))
    for column, name in enumerate(names):
        is_counted = pc.equal(values["objective"], name).to_numpy() & (items >= 0)
        parts = zip(_list_logged_values(events, candidates, name), separate, strict=True)
        merged = ItemValues(*(np.append(logged, other[is_counted]) for logged, other in parts))
        amounts[:, column] = aggregate_amounts(merged, len(amounts), rules.get_aggregation(name))
        totals[:, column] = np.bincount(item_requests, amounts[:, column], len(totals))
    return Amounts(amounts[: len(candidates.request_index)], totals)


def count_logged_amounts(events: pa.Table, candidates: Candidates, name: str) -> AmountCounts:
    """Return how many of the `candidates` of `events` have values of `name`, and different ones."""
    firsts, differing = find_item_firsts(*_list_logged_values(events, candidates, name)[:3])
    return AmountCounts(items=len(firsts), ambiguous_items=len(differing))


def _list_logged_values(events: pa.Table, candidates: Candidates, name: str) -> ItemValues:
    """Return the shown candidates' values in `events`. A row's time is not its feedback's."""
    lengths = pc.list_value_length(events["item_ids"]).fill_null(0).to_numpy()
    amounts = to_amounts(flatten_numbers(pc.map_lookup(events["feedback"], name, "first"), lengths))
    entries = np.flatnonzero(amounts)
    entries = entries[~np.isnan(candidates.positions[candidates.entry_candidates[entries]])]
    unknown = np.full(len(entries), -1)
    return ItemValues(candidates.entry_candidates[entries], amounts[entries], unknown, unknown)


def _locate_values(candidates: Candidates, values: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the item index of each of `values` or -1, and the request of each item.

    The items are the candidates, followed by those that requests with nothing shown are given.
    """
    requests = values["request_index"].to_numpy()
    shown = np.flatnonzero(candidates.is_shown)
    shown = shown[np.isin(candidates.request_index[shown], requests)]
    listing = candidates.request_index[shown], candidates.item_ids.take(shown).cast(pa.string())
    items = np.append(shown, -1)[locate_items(listing, (requests, values["item_id"]))]
    unlisted = np.flatnonzero(~np.isin(requests, listing[0]))
    keys = requests[unlisted] * len(unlisted) + encode_ids(values["item_id"].take(unlisted))
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    items[unlisted] = len(candidates.request_index) + inverse
    return items, np.append(candidates.request_index, requests[unlisted[firsts]])
