"""The result of `safro insights`, which the lake stores for the report."""

from datetime import date
from typing import Literal

from pydantic import BaseModel

from safro.lake import layout, storage
from safro.lake.records import read_record
from safro.statistics.intervals import Interval

INSIGHTS_FORMAT = 1
RECENT_DAYS = 7
FALSE_DISCOVERY_RATE = 0.05


class QueryRewrite(BaseModel):
    """A query that users typed directly after another one failed."""

    query: str
    users: int
    searches: int
    satisfied: int  # of `searches`, those that did not fail in turn


class FailingQuery(BaseModel):
    """A query that fails more often than its users' other queries do."""

    query: str
    users: int
    searches: int
    # These three cap the weight of each user.
    failure_rate: float
    expected_rate: float
    excess_failures: Interval
    significant: bool  # at FALSE_DISCOVERY_RATE, among all frequent queries
    rewrites: list[QueryRewrite]  # most satisfied searches first


class Regression(BaseModel):
    """A query, a context value or all searches, whose failure rate rose in the last RECENT_DAYS."""

    query: str | None = None
    context: dict[str, str] = {}
    users: int  # in the last RECENT_DAYS, as are `searches`
    searches: int
    earlier_rate: float
    recent_rate: float
    rise: Interval
    q_value: float


class SynonymCandidate(BaseModel):
    """A rewrite that many users of a query found, and that mostly satisfied them."""

    query: str
    rewrite: str
    kind: Literal["spelling", "synonym"]
    users: int
    searches: int
    satisfied: int


class Insights(BaseModel):
    """insights.json. Each query and context value in it has at least `min_query_users` users."""

    format_version: int = INSIGHTS_FORMAT
    through: date
    days: int
    min_query_users: int
    frequent_query_count: int
    compared_count: int  # of the queries and segments that were tested for a regression
    queries: list[FailingQuery]  # worst first
    regressions: list[Regression]  # most additional failures first
    synonyms: list[SynonymCandidate]  # most users first


def read_insights(lake: str) -> Insights | None:
    """Return the stored result of the lake at `lake`, if it has one."""
    return read_record(Insights, storage.join_path(lake, layout.INSIGHTS_FILE), INSIGHTS_FORMAT)
