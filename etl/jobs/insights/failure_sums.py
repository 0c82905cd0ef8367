"""Sums of failed searches by query, by context value and by rewrite.

Every sum of squares is over users, so that standard errors can be clustered by user. A query or
context value of fewer than `min_users` users is in no result.
"""

from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from etl.labels.text import normalize_queries

PERIODS = ("earlier", "recent")
MAX_ROWS = 100_000  # of each result, which the driver holds; the most frequent are kept
_MAX_SEARCHES_PER_USER = 5  # of one query; a user's further searches only refine their mean
_MIN_REWRITE_USERS = 2
# A rewrite fails at another rate than a first attempt, and only follows a failure. One usual rate
# for both would make every first attempt look worse or better than it is.
_ATTEMPT_TYPES = ("first", "rewrite")


class FailureSums(NamedTuple):
    """The results of `FailureAggregator.sum_failures`.

    `queries` and `segments` have, for each of PERIODS, the columns <period>_ followed by users,
    searches, failures, searches_squared, failures_squared and searches_times_failures.
    """

    # query, users; with each user's searches capped: weight, failures, excess, excess_squared
    queries: pa.Table
    segments: pa.Table  # name, value; both are null in the row of all searches
    rewrites: pa.Table  # previous_query, query, users, searches, satisfied


@dataclass(frozen=True)
class FailureAggregator:
    """Aggregates rows of `labels`. The period `recent` starts on `recent_from`."""

    recent_from: date
    min_users: int
    quick_switch_satisfies: bool

    def sum_failures(self, labels: DataFrame) -> FailureSums:
        """Return the sums of `labels`, without automated user-days."""
        switch_fails = F.col("quick_switch") & F.lit(not self.quick_switch_satisfies)
        labels = labels.withColumns(
            {
                "user": F.xxhash64("user_id"),
                "failed": F.col("reformulated") | switch_fails,
                "recent": F.col("day") >= self.recent_from,
                "earlier": F.col("day") < self.recent_from,
            }
        )
        searches = _link_rewrites(labels).cache()
        try:
            queries = self._sum_queries(searches)
            rewrites = _sum_rewrites(searches, queries.select(["query"]))
        finally:
            searches.unpersist()
        return FailureSums(queries, self._sum_segments(labels), rewrites)

    def _sum_queries(self, searches: DataFrame) -> pa.Table:
        counts = searches.groupBy("query").count().where(F.col("count") >= self.min_users)
        frequent = counts.orderBy(F.desc("count"), "query").limit(MAX_ROWS)
        user_totals = searches.groupBy("user").agg(*_count_searches(_ATTEMPT_TYPES, "user_"))
        totals = searches.agg(*_count_searches(_ATTEMPT_TYPES, "total_"))
        by_user = (
            searches.join(F.broadcast(frequent), "query", "semi")
            .groupBy("user", "query")
            .agg(*_count_searches((*_ATTEMPT_TYPES, *PERIODS)))
            .join(user_totals.hint("shuffle_hash"), "user")
            .crossJoin(F.broadcast(totals))
        )
        search_count = F.col("first_searches") + F.col("rewrite_searches")
        failure_count = F.col("first_failures") + F.col("rewrite_failures")
        weight = F.least(search_count, F.lit(_MAX_SEARCHES_PER_USER))
        expected = _predict_failures("first") + _predict_failures("rewrite")
        excess = (failure_count - expected) * weight / search_count
        sums = by_user.groupBy("query").agg(
            F.count("*").alias("users"),
            F.sum(weight).alias("weight"),
            F.sum(failure_count * weight / search_count).alias("failures"),
            F.sum(excess).alias("excess"),
            F.sum(excess * excess).alias("excess_squared"),
            *_sum_period_moments(),
        )
        return sums.where(F.col("users") >= self.min_users).toArrow()

    def _sum_segments(self, labels: DataFrame) -> pa.Table:
        all_searches = "array(named_struct('key', string(NULL), 'value', string(NULL)))"
        entries = F.expr(f"inline(concat({all_searches}, nvl(map_entries(context), array())))")
        by_user = (
            labels.where(~F.col("automated"))
            .select("user", "failed", *PERIODS, entries.alias("name", "value"))
            .groupBy("user", "name", "value")
            .agg(*_count_searches(PERIODS))
        )
        sums = by_user.groupBy("name", "value").agg(*_sum_period_moments())
        sums = sums.where(F.col("recent_users") >= self.min_users)
        return sums.orderBy(F.desc("recent_users"), "name", "value").limit(MAX_ROWS).toArrow()


def _link_rewrites(labels: DataFrame) -> DataFrame:
    """Return each search with its normalised query, and `previous_query` if that one failed."""
    normalize = F.arrow_udf(normalize_queries, "string")
    flags = ("failed", *PERIODS)
    searches = labels.select("user", "ts", "automated", *flags, normalize("query").alias("query"))
    in_order = Window.partitionBy("user").orderBy("ts", "query")  # the order of the label rules
    previous_query = F.lag(F.when(F.col("failed"), F.col("query"))).over(in_order)
    return (
        searches.withColumn("previous_query", previous_query)
        .where(~F.col("automated"))
        .select("user", "query", "previous_query", *flags)
        .withColumn("first", F.col("previous_query").isNull())
        .withColumn("rewrite", ~F.col("first"))
    )


def _sum_rewrites(searches: DataFrame, queries: pa.Table) -> pa.Table:
    """Return the sums of the pairs whose two sides are both in `queries`."""
    allowed = F.broadcast(searches.sparkSession.createDataFrame(queries, "query string"))
    pairs = searches.join(allowed, "query", "semi").join(
        allowed.toDF("previous_query"), "previous_query", "semi"
    )
    sums = pairs.groupBy("previous_query", "query").agg(
        F.count_distinct("user").alias("users"),
        F.count("*").alias("searches"),
        F.count_if(~F.col("failed")).alias("satisfied"),
    )
    sums = sums.where(F.col("users") >= _MIN_REWRITE_USERS)
    return sums.orderBy(F.desc("users"), "previous_query", "query").limit(MAX_ROWS).toArrow()


def _count_searches(flags: tuple[str, ...], prefix: str = "") -> list[Column]:
    """Return the aggregates <prefix><flag>_searches and <prefix><flag>_failures."""
    return [
        F.count_if(F.col(flag) & condition).alias(f"{prefix}{flag}_{name}")
        for flag in flags
        for name, condition in (("searches", F.lit(True)), ("failures", F.col("failed")))
    ]


def _predict_failures(attempt_type: str) -> Column:
    """Return a user's expected failures on a query, from their rate on all their other queries.

    The rate of all users counts as one more search, for a user who has no other query.
    """
    searches, failures = f"{attempt_type}_searches", f"{attempt_type}_failures"
    overall_rate = F.col(f"total_{failures}") / F.greatest(f"total_{searches}", F.lit(1))
    other_failures = F.col(f"user_{failures}") - F.col(failures)
    other_searches = F.col(f"user_{searches}") - F.col(searches)
    return F.col(searches) * (other_failures + overall_rate) / (other_searches + 1)


def _sum_period_moments() -> list[Column]:
    """Return the period columns of FailureSums, as aggregates of rows that are one user each."""
    aggregates = []
    for period in PERIODS:
        searches, failures = F.col(f"{period}_searches"), F.col(f"{period}_failures")
        terms = {
            "users": (searches > 0).cast("int"),
            "searches": searches,
            "failures": failures,
            "searches_squared": searches * searches,
            "failures_squared": failures * failures,
            "searches_times_failures": searches * failures,
        }
        aggregates += [F.sum(term).alias(f"{period}_{name}") for name, term in terms.items()]
    return aggregates
