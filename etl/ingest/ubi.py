"""OpenSearch User Behavior Insights: queries become the log, and events its feedback."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.ingest.arrays import coalesce_arrays, create_lists, flatten_lists, to_mask
from etl.ingest.columns import ArrowColumn
from etl.ingest.fields import FieldResolver
from etl.ingest.parser import ParsedBatch, RowParser, SourceBatch
from etl.ingest.payloads import FEEDBACK_INPUT, LOG_INPUT

UBI_ACTIONS = ("impression", "click", "add_to_cart", "purchase")
_DEFAULT_MAPPING = {
    "user_id": ["client_id"],
    "ts": ["timestamp"],
    "query": ["user_query"],
    "search_id": ["query_id"],
    "item_id": ["event_attributes.object.object_id"],
    "query_response_hit_ids": ["query_response_hit_ids", "query_response_object_ids"],
}
_BULK_ACTIONS = {"index", "create", "update", "delete"}


def unwrap_documents(objects: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the documents without their `_source` wrappers and the bulk format's action lines."""
    return [
        document if type(document := item.get("_source")) is dict else item
        for item in objects
        if len(item) != 1 or not item.keys() <= _BULK_ACTIONS
    ]


@dataclass(frozen=True)
class UbiParser(RowParser):
    """Parses UBI documents. An action among `objectives` counts as 1 for that objective."""

    def parse_batches(self, batch: SourceBatch) -> Iterator[ParsedBatch]:
        fields = FieldResolver(batch.roots, _DEFAULT_MAPPING | dict(self.mapping), self.source_name)
        actions = fields.read_text("action_name")
        is_event = to_mask(actions.is_valid())
        shared = {
            "user_id": fields.read_ids("user_id", self.anonymous_ids),
            "ts": fields.read_text("ts"),
            "search_id": fields.read_text("search_id"),
        }
        queries = shared | {"query": fields.read_text("query"), "results": _read_hits(fields)}
        for name, columns in fields.find_prefixed_columns("context", str).items():
            queries[f"context_{name}"] = coalesce_arrays([column.read_text() for column in columns])
        events = shared | {"item_id": fields.read_text("item_id")}
        for name in self.objectives:
            action_names = pa.array(self.mapping.get(name, [name]), pa.string())
            events[name] = pc.if_else(pc.is_in(actions, action_names), 1, None)

        parser = replace(RowParser(**vars(self)), mapping={})
        yield from replace(parser, input_type=LOG_INPUT).parse_batches(
            replace(batch, roots=[_select_rows(queries, ~is_event)])
        )
        if is_event.any():
            feedback_input = replace(FEEDBACK_INPUT, section="input")
            yield from replace(parser, input_type=feedback_input).parse_batches(
                SourceBatch([_select_rows(events, is_event)])
            )


def _read_hits(fields: FieldResolver) -> pa.Array:
    """Return each query's hits as a list of (item_id, position)."""
    alternatives = [pa.nulls(fields.row_count, pa.list_(pa.field("element", pa.string())))]
    for column in fields.find_columns("query_response_hit_ids"):
        if exploded := column.decode_text().explode_lists():
            alternatives.append(create_lists(exploded[0], exploded[1].read_text()))
    offsets, item_ids = flatten_lists(coalesce_arrays(alternatives))
    positions = np.arange(len(item_ids)) - np.repeat(offsets[:-1], np.diff(offsets)) + 1
    hits = pa.StructArray.from_arrays([item_ids, pa.array(positions)], ["item_id", "position"])
    return create_lists(offsets, hits)


def _select_rows(columns: dict[str, pa.Array], mask: np.ndarray) -> ArrowColumn:
    return ArrowColumn(pa.record_batch(columns).filter(mask).to_struct_array())
