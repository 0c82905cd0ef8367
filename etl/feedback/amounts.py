"""Aggregation: how the values of one objective for one shown item become its amount.

    sum       the total of the distinct events
    max       the largest value
    unnamed   the largest positive value plus the smallest negative one

The last takes the largest of a flag and subtracts a refund. It is a guess where an item has
different values, so `AmountCounts` tells when a team must name the aggregation. A value of 0 is no
feedback. No result depends on the order of the values.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.arrays import mark_run_starts
from etl.days import SECOND_US
from safro.feedback_settings import Aggregation

RESEND_S = 60  # an equal value within this time of another, with no `event_id`, is the same event
# One value of the `feedback` table. `time_us` is -1 if it has no time.
VALUE_SCHEMA = pa.schema(
    {
        "objective": pa.string(),
        "item_id": pa.string(),
        "event_id": pa.string(),
        "time_us": pa.int64(),
        "amount": pa.float32(),
    }
)


class ItemValues(NamedTuple):
    """The n non-zero values of one objective. Every field is [n]."""

    items: np.ndarray  # an index that is equal exactly for one item of one request
    amounts: np.ndarray  # float32
    times_us: np.ndarray  # -1 if unknown
    event_codes: np.ndarray  # equal exactly for one `event_id`; -1 if there is none


def to_amounts(values: np.ndarray) -> np.ndarray:
    """Return `values` as float32, with 0 in place of those that are not finite."""
    with np.errstate(over="ignore"):
        return np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)


def aggregate_amounts(
    values: ItemValues, item_count: int, aggregation: Aggregation | None
) -> np.ndarray:
    """Return the amount of each item, float32 [item_count]; 0 if it has no value."""
    if aggregation == "sum":
        distinct = _find_distinct_events(values)
        return to_amounts(np.bincount(values.items[distinct], values.amounts[distinct], item_count))
    largest = np.full(item_count, np.nan, np.float32)
    np.fmax.at(largest, values.items, values.amounts)
    if aggregation == "max":
        return np.nan_to_num(largest, copy=False)
    smallest = np.zeros(item_count, np.float32)
    np.minimum.at(smallest, values.items, values.amounts)
    return np.fmax(largest, 0) + smallest


def find_item_firsts(
    items: np.ndarray, amounts: np.ndarray, times_us: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each item's first value, and of the first that differs from it."""
    order = np.lexsort((amounts, times_us, items))
    is_first = mark_run_starts(items[order])
    differing = order[amounts[order] != amounts[order[is_first]][np.cumsum(is_first) - 1]]
    return order[is_first], differing[mark_run_starts(items[differing])]


def _find_distinct_events(values: ItemValues) -> np.ndarray:
    """Return the index of one value of each event.

    Values with one `event_id` and sign are one event, so a refund may repeat its order's id. Of
    the others, a run of equal values, each within RESEND_S of the previous, is one event. It is no
    further event if one of the run has an id. A value with no time joins the earliest such run.
    """
    items, amounts, times_us, codes = values
    order = np.lexsort((times_us, amounts, items))
    is_start = mark_run_starts(items[order], amounts[order])
    is_start[1:] |= (np.diff(times_us[order]) > RESEND_S * SECOND_US) & (times_us[order][:-1] >= 0)
    has_id = np.bincount(np.cumsum(is_start) - 1, codes[order] >= 0) > 0
    unidentified = order[is_start][~has_id]

    is_negative = amounts < 0
    order = np.lexsort((-np.abs(amounts), is_negative, codes, items))
    identified = order[mark_run_starts(items[order], codes[order], is_negative[order])]
    distinct = np.concatenate([unidentified, identified[codes[identified] >= 0]])
    return distinct[np.argsort(amounts[distinct])]  # fixes the rounding of the sums
