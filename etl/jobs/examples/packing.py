"""Rows of `examples`, from labelled searches and their rows of `events` and `feedback`."""

from collections.abc import Collection, Iterable

import msgspec
import numpy as np
import pyarrow as pa

from etl.arrays import hash_strings
from etl.feedback.rules import FeedbackRules
from etl.jobs.examples.candidate_feedback import compute_amounts
from etl.jobs.examples.candidates import merge_candidates, select_request_values
from etl.jobs.examples.logged_actions import select_logged_actions
from etl.jobs.examples.usability import assess_requests
from etl.schemas import EXAMPLES
from safro.fusion import Fusion
from safro.lake.example_records import Exclusion
from safro.lake.manifest import WeightOrders

SEARCH_INDEX = "search_index"  # the column by which rows of events and feedback name their search

# Users are hashed into 100 buckets. Each split takes the buckets below its bound.
_SPLIT_BOUNDS = {"train": 60, "validation": 75, "test": 100}


def pack_examples(
    searches: pa.Table,
    events: pa.Table,
    feedback: pa.Table,
    fusion: Fusion,
    rules: FeedbackRules,
    feedback_names: Collection[str],
    weight_orders: WeightOrders,
) -> tuple[pa.Table, tuple[Exclusion, ...]]:
    """Return the examples of the usable `searches`, in their order, and the exclusions.

    Args:
        searches: The label columns of `examples`, with `history` and `shard`.
        events: The searches' rows, each with the SEARCH_INDEX of its row in `searches`.
        feedback: The values attributed to them, with VALUE_SCHEMA and a SEARCH_INDEX.
        fusion: Defines the objectives, and which scores are valid.
        rules: Say how values add up.
        feedback_names: The objectives with mature feedback. The others get NaN, not 0.
        weight_orders: The names of weights that were logged without them.
    """
    objectives, count = fusion.objectives, searches.num_rows
    index = events[SEARCH_INDEX].to_numpy()
    candidates = merge_candidates(events, index, count, objectives)
    values = feedback.rename_columns({SEARCH_INDEX: "request_index"})
    amounts = compute_amounts(events, candidates, values, objectives, rules)
    usability = assess_requests(events, index, candidates, fusion)

    kept, is_usable = np.flatnonzero(usability.is_kept), usability.is_usable
    candidate_counts = candidates.count_by_request(kept)[is_usable]
    offsets = np.concatenate([[0], np.cumsum(candidate_counts)]).astype(np.int32)
    has_feedback = np.array([name in feedback_names for name in objectives])
    is_observed = candidates.is_shown[kept, None] & has_feedback
    item_ids = pa.ListArray.from_arrays(offsets, candidates.item_ids.take(kept).cast(pa.string()))
    actions = select_logged_actions(events, index, count, objectives, weight_orders)
    contexts, models = (
        select_request_values(events[name], events, index, count).filter(is_usable)
        for name in ("context", "model")
    )
    searches = searches.filter(is_usable)
    buckets = hash_strings(searches["user_id"]) % 100
    split_index = np.searchsorted(list(_SPLIT_BOUNDS.values()), buckets, side="right")
    columns = dict(zip(searches.schema.names, searches.columns, strict=True)) | {
        "bucket": buckets,
        "split": pa.array(list(_SPLIT_BOUNDS)).take(split_index),
        "context": _encode_json(
            {name: value for name, value in entries or () if value is not None}
            for entries in contexts.to_pylist()
        ),
        "model": models.fill_null(""),
        "candidates": candidate_counts,
        "item_ids": _encode_json(item_ids.to_pylist()),
        "scores": pack_arrays(candidates.scores[kept], offsets),
        "feedback": pack_arrays(np.where(is_observed, amounts.by_candidate[kept], np.nan), offsets),
        "feedback_totals": pack_arrays(
            np.where(has_feedback, amounts.by_request[is_usable], np.nan)
        ),
        "positions": pack_arrays(np.nan_to_num(candidates.positions[kept, None]), offsets, "<i4"),
        "weights": pack_arrays(actions.weights[is_usable]),
        "has_other_weights": actions.has_other_weights[is_usable],
        "propensity": actions.propensities[is_usable],
    }
    examples = pa.table({name: columns[name] for name in EXAMPLES.columns})
    return examples.cast(EXAMPLES.arrow_schema), usability.exclusions


def pack_arrays(
    values: np.ndarray, offsets: np.ndarray | None = None, dtype: str = "<f4"
) -> pa.Array:
    """Return a binary array with the bytes of `values` [rows, width] between adjacent `offsets`.

    By default each row is one value.
    """
    values = np.ascontiguousarray(values, dtype)
    row_offsets = np.arange(len(values) + 1) if offsets is None else offsets
    byte_offsets = (row_offsets * values.shape[1] * values.itemsize).astype(np.int32)
    buffers = [None, pa.py_buffer(byte_offsets), pa.py_buffer(values.reshape(-1))]
    return pa.Array.from_buffers(pa.binary(), len(byte_offsets) - 1, buffers)


def _encode_json(values: Iterable[object]) -> pa.Array:
    return pa.array(map(msgspec.json.encode, values), pa.string())
