"""Extracting the columns of a request, a feedback row or an activity row, except the time."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.ingest.arrays import (
    NESTED_VALUE,
    coalesce_arrays,
    create_lists,
    create_map,
    create_offsets,
    find_substring,
    flatten_lists,
    match_pattern,
    reduce_any,
    to_mask,
)
from etl.ingest.columns import JsonColumn, SourceColumn, normalize_column_name
from etl.ingest.context import extract_context
from etl.ingest.fields import FieldResolver
from etl.ingest.numbers import NumberParser
from etl.schemas import ACTIVITY, EVENTS, FEEDBACK, Table
from safro.identity import map_distinct_values, normalize_ids

MAX_QUERY_CHARS = 4096
MAX_CANDIDATES = 10_000
# The column `query` is not the feedback of an objective that has a `score_query`.
_NON_FEEDBACK_NAMES = ("userid", "ts", "query", "searchid", "itemid", "position", "model")
_BLANK = r"^[\t-\r\x1c-\x20\x85\p{Z}]*$"  # what `str.split` treats as white space


@dataclass(frozen=True)
class PayloadSource:
    """One batch of source fields, and what is needed to interpret them."""

    fields: FieldResolver
    number_parser: NumberParser
    objectives: Sequence[str]  # the names that a column of feedback may have
    anonymous_ids: Collection[str]

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {normalize_column_name(name): name for name in reversed(self.objectives)}

    def normalize_objective(self, name: str) -> str:
        """Return the first spelling of the objective `name`, in `objectives` or in this batch."""
        return self._spellings.setdefault(normalize_column_name(name), re.sub(r"[ .]+", "_", name))


@dataclass
class Payload:
    columns: dict[str, pa.Array]  # the table's columns that the source has
    rejections: dict[str, np.ndarray]  # reason: row mask [n], in order of precedence
    scored_rows: dict[str, np.ndarray] = field(default_factory=dict)  # objective: row mask [n]
    itemless_score_count: int = 0  # rows that have scores but no item id
    fallback_ids: Sequence[pa.Array] = ()  # see InputStatistics.fallback_hashes


@dataclass(frozen=True)
class InputType:
    """One sort of input file, and the table that its rows become."""

    name: str
    table: Table
    section: str  # of the settings
    required_columns: tuple[str, ...]
    extract_payload: Callable[[PayloadSource], Payload]
    time_column: str = "ts"
    allows_dates: bool = False  # whether a date with no time of day is a time


def _extract_request(source: PayloadSource) -> Payload:
    fields = source.fields
    id_columns = fields.read_id_columns("user_id", source.anonymous_ids)
    user_ids, queries = fields.coalesce_columns(id_columns), fields.read_text("query")
    is_long = to_mask(pc.greater(pc.binary_length(queries), MAX_QUERY_CHARS))
    if is_long.any():
        is_long = to_mask(pc.greater(pc.utf8_length(queries), MAX_QUERY_CHARS))
    payload = Payload(
        {"user_id": user_ids, "query": queries, "search_id": fields.read_ids("search_id")},
        {
            "malformed": np.zeros(fields.row_count, bool),
            "no_user": to_mask(user_ids.is_null()),
            "empty_query": to_mask(queries.is_null()) | match_pattern(queries, _BLANK),
            "query_too_long": is_long,
        },
    )
    payload.fallback_ids = [ids.filter(pc.not_equal(ids, user_ids)) for ids in id_columns[1:]]
    if columns := fields.find_columns("weights"):
        payload.columns["weights"] = source.number_parser.parse_vectors(columns)
    if columns := fields.find_scalar_columns("propensity"):
        payload.columns["propensity"] = source.number_parser.parse_numbers(columns)
    if context := extract_context(fields, source.number_parser.decimal_mark):
        payload.columns["context"] = create_map(context)
    payload.columns |= _extract_rollout(source)
    _add_candidates(source, payload)
    if "weights" in payload.columns and (columns := fields.find_columns("objectives")):
        names = _extract_weight_names(source, columns, payload.columns["weights"])
        payload.columns["objectives"] = names
    return payload


def _extract_weight_names(
    source: PayloadSource, columns: list[SourceColumn], weights: pa.Array
) -> pa.Array:
    """Return each row's names of `weights`, from arrays or from text such as `click,price`.

    A log may use the column for something else, so a list of another length is null.
    """
    alternatives = []
    for column in columns:
        if exploded := column.explode_lists():
            alternatives.append((exploded[0], exploded[1].read_text()))
        if not column.is_nested:
            texts = pc.utf8_trim(column.read_text(), "[](){} ")
            alternatives.append(flatten_lists(pc.split_pattern_regex(texts, "[,;|]")))
    lists = []
    for offsets, names in alternatives:
        trimmed = pc.utf8_trim(names.fill_null(""), "\"' ")
        names = map_distinct_values(trimmed, source.normalize_objective)
        fits = to_mask(pc.equal(pc.list_value_length(weights), np.diff(offsets)))
        lists.append(create_lists(offsets, names).take(pa.array(np.arange(len(fits)), mask=~fits)))
    return coalesce_arrays(lists or [pa.nulls(len(weights), pa.list_(pa.string()))])


def _extract_rollout(source: PayloadSource) -> dict[str, pa.Array]:
    """A log may use these names for something else, so a bad value is null and rejects no row."""
    number_parser = NumberParser(source.number_parser.decimal_mark, source.fields.row_count)

    def read_names(columns: list[SourceColumn]) -> pa.Array:
        markers = ("null", NESTED_VALUE)
        return coalesce_arrays([normalize_ids(column.read_text(), markers) for column in columns])

    readers: dict[str, Callable[[list[SourceColumn]], pa.Array]] = {
        "model": read_names,
        "rollout": read_names,
        "explore": number_parser.parse_numbers,
        "greedy_weights": number_parser.parse_vectors,
    }
    return {
        name: read(columns)
        for name, read in readers.items()
        if (columns := source.fields.find_columns(name))
    }


def _add_candidates(source: PayloadSource, payload: Payload) -> None:
    """Each row takes its candidates from `results`, or else from its own `item_id`."""
    fields = source.fields
    groups = []
    for column in fields.find_columns("results"):
        results = column.decode_text()
        if results is not column and isinstance(results, JsonColumn):
            payload.rejections["malformed"] |= results.find_undecodable()
        if exploded := results.explode_lists():
            offsets, elements = exploded
            groups.append(
                _extract_candidates(source, payload, fields.enter_elements(elements), offsets)
            )
    if not any(groups) or fields.find_columns("item_id"):
        groups.append(_extract_candidates(source, payload, fields, None))

    is_taken = np.zeros(fields.row_count, bool)
    merged: dict[tuple[str, str], list[pa.Array]] = {}
    for group in filter(None, groups):
        has_items = to_mask(group["item_ids", ""].is_valid())
        indices = pa.array(np.arange(fields.row_count), mask=is_taken)
        for key, lists in group.items():
            merged.setdefault(key, []).append(lists.take(indices) if indices.null_count else lists)
        is_taken |= has_items
    maps: dict[str, dict[str, pa.Array]] = {}
    for (name, objective), alternatives in merged.items():
        target = maps.setdefault(name, {}) if objective else payload.columns
        target[objective or name] = coalesce_arrays(alternatives)
    payload.columns |= {name: create_map(entries) for name, entries in maps.items()}
    payload.scored_rows = {o: to_mask(v.is_valid()) for o, v in maps.get("scores", {}).items()}
    if merged:
        counts = pc.list_value_length(payload.columns["item_ids"])
        payload.rejections["too_many_candidates"] = to_mask(pc.greater(counts, MAX_CANDIDATES))


def _extract_candidates(
    source: PayloadSource, payload: Payload, fields: FieldResolver, offsets: np.ndarray | None
) -> dict[tuple[str, str], pa.Array]:
    """Return list arrays by (column, objective). Without `offsets`, each row is one candidate."""
    if offsets is None:
        offsets = create_offsets(np.ones(fields.row_count, np.int32))
    prefixed = fields.find_prefixed_columns("score", source.normalize_objective)
    score_columns = {name: each for name, each in prefixed.items() if not each[0].is_nested}
    if not fields.find_columns("item_id"):
        for columns in score_columns.values():
            count = reduce_any(to_mask(columns[0].read_text().is_valid()), offsets).sum()
            payload.itemless_score_count = max(payload.itemless_score_count, int(count))
        return {}

    item_ids = fields.read_ids("item_id")
    payload.rejections["malformed"] |= reduce_any(find_substring(item_ids, NESTED_VALUE), offsets)
    lists = {("item_ids", ""): create_lists(offsets, item_ids)}

    def parse_lists(columns: list[SourceColumn], required: pa.Array) -> pa.Array:
        """Only rows in which `required` is not null are read, whatever other rows hold."""
        is_skipped = to_mask(required.is_null()) & (np.diff(offsets) > 0)
        if is_skipped.any():
            is_read = np.repeat(~is_skipped, np.diff(offsets))
            columns = [c.take_rows(np.where(is_read, np.arange(len(c)), -1)) for c in columns]
        return create_lists(offsets, source.number_parser.parse_numbers(columns, offsets))

    for name, columns in score_columns.items():
        lists["scores", name] = parse_lists(columns, lists["item_ids", ""])
    for name, columns in _find_feedback(fields, [*score_columns, *source.objectives]).items():
        required_key = ("item_ids", "") if name in source.objectives else ("scores", name)
        lists["feedback", name] = parse_lists(columns, lists[required_key])
    if columns := fields.find_scalar_columns("position"):
        position_offsets, positions = flatten_lists(parse_lists(columns, lists["item_ids", ""]))
        positions = pc.if_else(pc.less(pc.abs(positions), 2**31), positions, None)
        lists["positions", ""] = create_lists(position_offsets, positions.cast("int32", safe=False))
    return lists


def _find_feedback(fields: FieldResolver, names: Iterable[str]) -> dict[str, list[SourceColumn]]:
    spellings = dict.fromkeys(_NON_FEEDBACK_NAMES, "")
    for name in names:
        spellings.setdefault(normalize_column_name(name), name)
    columns = {name: fields.find_scalar_columns(name) for name in spellings.values() if name}
    return {name: matches for name, matches in columns.items() if matches}


def _extract_feedback(source: PayloadSource) -> Payload:
    fields = source.fields
    columns = {
        "search_id": fields.read_ids("search_id"),
        "item_id": fields.read_ids("item_id"),
        "user_id": fields.read_ids("user_id", source.anonymous_ids),
        "event_id": fields.read_ids("event_id"),
    }
    if feedback := _find_feedback(fields, source.objectives):
        values = {name: source.number_parser.parse_numbers(c) for name, c in feedback.items()}
        columns["feedback"] = create_map(values)
    rejections = {
        "no_search": to_mask(columns["search_id"].is_null()),
        "no_item": to_mask(columns["item_id"].is_null()),
    }
    return Payload(columns, rejections)


def _extract_activity(source: PayloadSource) -> Payload:
    user_ids = source.fields.read_ids("user_id", source.anonymous_ids)
    return Payload({"user_id": user_ids}, {"no_user": to_mask(user_ids.is_null())})


LOG_INPUT = InputType("log", EVENTS, "input", ("user_id", "ts", "query"), _extract_request)
FEEDBACK_INPUT = InputType(
    "feedback", FEEDBACK, "input.feedback", ("search_id", "item_id"), _extract_feedback
)
ACTIVITY_INPUT = InputType(
    "activity", ACTIVITY, "input.activity", ("user_id", "ts"), _extract_activity, allows_dates=True
)
INPUT_TYPES = {each.name: each for each in (LOG_INPUT, FEEDBACK_INPUT, ACTIVITY_INPUT)}
