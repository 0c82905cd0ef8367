"""The tables of a lake: columns, the key that identifies a row, and partitions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from safro.history import HISTORY_FEATURES

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Table:
    """The definition of one Delta table. `key` identifies a row."""

    name: str
    columns: dict[str, str]  # name: Spark SQL type
    key: tuple[str, ...]
    partitions: tuple[str, ...] = ("day",)
    user_features: tuple[str, ...] = ()  # those of `columns` that come from a team's own table

    @property
    def ddl(self) -> str:
        """The columns as a Spark DDL string."""
        return ", ".join(f"{name} {sql_type}" for name, sql_type in self.columns.items())

    @property
    def statistics_columns(self) -> list[str]:
        """The times and numbers whose ranges the Delta log holds. None derives from an id."""
        return [
            name
            for name, sql_type in self.columns.items()
            if sql_type in ("timestamp", "date", "int", "bigint", "float", "double")
            and name not in (*self.partitions, "row_hash", "bucket", "length", *self.user_features)
        ]

    @cached_property
    def arrow_schema(self) -> pa.Schema:
        """The columns as an Arrow schema. Timestamps are UTC microseconds."""
        import pyarrow as pa

        return pa.schema({name: to_arrow_type(value) for name, value in self.columns.items()})


def to_arrow_type(sql_type: str) -> pa.DataType:
    """Return the Arrow type of a Spark SQL type. Map keys must be strings."""
    import pyarrow as pa  # not at module level: `safro status` imports this module

    if sql_type.startswith("array<"):
        return pa.list_(pa.field("element", to_arrow_type(sql_type[len("array<") : -1])))
    if sql_type.startswith("map<string,"):
        return pa.map_(pa.string(), to_arrow_type(sql_type[len("map<string,") : -1]))
    if sql_type == "timestamp":
        return pa.timestamp("us", "UTC")
    aliases = {"bigint": "int64", "int": "int32", "date": "date32", "boolean": "bool"}
    return pa.type_for_alias(aliases.get(sql_type, sql_type))


# Columns of every input row. `clock_us` is the wall-clock time of a timestamp that had no zone,
# so that the lake's zone can change. `row_hash` covers every column except the time.
_ROW = {"ts": "timestamp", "day": "date", "clock_us": "bigint", "row_hash": "bigint"}
_ROW_KEY = ("row_hash", "ts")

# Candidates are parallel arrays. A flat row is an event with one candidate.
EVENTS = Table(
    "events",
    {
        "user_id": "string",
        "query": "string",
        "search_id": "string",
        "context": "map<string,string>",
        "weights": "array<double>",
        "propensity": "double",
        "item_ids": "array<string>",
        "positions": "array<int>",
        "scores": "map<string,array<double>>",
        "feedback": "map<string,array<double>>",
        **_ROW,
        # The keys of the same names in `Decision.record`.
        "model": "string",
        "rollout": "string",
        "explore": "double",
        "greedy_weights": "array<double>",
        "objectives": "array<string>",
    },
    key=_ROW_KEY,
)
FEEDBACK = Table(
    "feedback",
    {
        "search_id": "string",
        "item_id": "string",
        "user_id": "string",
        "feedback": "map<string,double>",
        **_ROW,
        "event_id": "string",
    },
    key=_ROW_KEY,
)
ACTIVITY = Table("activity", {"user_id": "string", **_ROW}, key=_ROW_KEY)
REJECTS = Table(
    "rejects",
    {"source": "string", "reason": "string", "user_id": "string", "content": "string", **_ROW},
    key=_ROW_KEY,
)

_SEARCH = {
    "search_id": "string",
    "user_id": "string",
    "ts": "timestamp",
    "day": "date",
    "query": "string",
}
_SEARCH_KEY = ("user_id", "ts", "search_id", "query")  # a log may reuse a search_id
SEARCHES = Table(
    "searches",
    {**_SEARCH, "last_ts": "timestamp", "context": "map<string,string>"},
    key=_SEARCH_KEY,
)
LABELS = Table(
    "labels",
    {
        **_SEARCH,
        "gap_s": "double",
        "baseline_s": "double",
        "baseline_source": "string",  # user, population or default
        "reformulated": "boolean",
        "quick_switch": "boolean",
        "retained": "boolean",
        "satisfaction": "double",
        "final": "boolean",
        "automated": "boolean",
        "normalized_query": "string",
        "next_query": "string",
        "context": "map<string,string>",
    },
    key=_SEARCH_KEY,
)

# No column depends on a later day, so features built from this table cannot leak labels.
USER_DAYS = Table(
    "user_days",
    {
        "user_id": "string",
        "day": "date",
        "searches": "int",
        "follow_ups": "int",  # searches that reformulated an earlier one of the same day
        "log_gap_sum": "double",  # of log(1 + seconds) between the day's searches
        "own_baseline_s": "double",
        "automated": "boolean",
    },
    key=("user_id", "day"),
)

HISTORY = Table(
    "history",
    {"user_id": "string", **dict.fromkeys(HISTORY_FEATURES, "float")},
    key=("user_id",),
    partitions=(),
)


def get_history_table(feature_names: Sequence[str]) -> Table:
    """Return HISTORY with a column for each of `feature_names`, which include the built-in ones."""
    added = {name: "float" for name in feature_names if name not in HISTORY.columns}
    return replace(HISTORY, columns=HISTORY.columns | added, user_features=tuple(added))


# Petastorm reads neither ragged lists nor nulls, so arrays are packed little-endian bytes.
EXAMPLES = Table(
    "examples",
    {
        "search_id": "string",
        "user_id": "string",
        "ts": "timestamp",
        "day": "date",
        "bucket": "int",
        "query": "string",
        "context": "string",
        "history": "binary",
        "candidates": "int",
        "item_ids": "string",
        "scores": "binary",
        "feedback": "binary",
        "feedback_totals": "binary",
        "positions": "binary",
        "weights": "binary",
        "propensity": "double",
        "model": "string",
        "gap_s": "double",
        "satisfaction": "double",
        "reformulated": "boolean",
        "quick_switch": "boolean",
        "retained": "boolean",
        "split": "string",
        "shard": "int",
        "has_other_weights": "boolean",
    },
    key=_SEARCH_KEY,
    partitions=("split", "shard"),
)

# Digests of the ids of forgotten users and of their searches.
FORGOTTEN = Table(
    "forgotten",
    {"digest": "string", "length": "int", "day": "date", "ts": "timestamp", "replaced": "boolean"},
    key=("digest", "length", "day", "ts", "replaced"),
    partitions=(),
)

TABLES = {
    table.name: table
    for table in (
        EVENTS,
        FEEDBACK,
        ACTIVITY,
        REJECTS,
        SEARCHES,
        USER_DAYS,
        LABELS,
        HISTORY,
        EXAMPLES,
    )
}
ALL_TABLES = (*TABLES.values(), FORGOTTEN)
