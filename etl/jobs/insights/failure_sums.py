"""Sums of failed searches by query, by context value and by rewrite.

Every sum of squares is over users, so that standard errors can be clustered by user. A query or
context value of fewer than `min_users` users is in no result.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from etl.labels.text import normalize_queries
from etl.schemas import LABELS

MAX_ROWS = 100_000  # of each result, which the driver holds; the most frequent are kept
_MAX_SEARCHES_PER_USER = 5  # of one query; a user's further searches only refine their mean
_MIN_REWRITE_USERS = 2
_PAIR = ("previous_query", "query")
# A rewrite fails at another rate than a first attempt, and only follows a failure. One usual rate
# for both would make every first attempt look worse or better than it is.
_ATTEMPT_TYPES = {"first": "NOT is_rewrite", "rewrite": "is_rewrite"}
_PERIODS = {"earlier": "NOT is_recent", "recent": "is_recent"}


class FailureSums(NamedTuple):
    """The results of `FailureAggregator.sum_failures`.

    `queries` and `segments` have the columns earlier_ and recent_, each followed by users,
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
        if "normalized_query" not in labels.columns:  # the lake is not yet migrated to format 3
            text = F.arrow_udf(normalize_queries, "string")("query")  # type: ignore[call-overload]
            context = F.lit(None).cast(LABELS.columns["context"])
            labels = labels.withColumns({"normalized_query": text, "context": context})
        switch_fails = F.col("quick_switch") & F.lit(not self.quick_switch_satisfies)
        searches = labels.select(
            *("ts", "gap_s", "automated", "context"),
            F.xxhash64("user_id").alias("user"),
            F.col("normalized_query").alias("text"),
            (F.col("reformulated") | switch_fails).cast("int").alias("failures"),
            (F.col("day") >= self.recent_from).alias("is_recent"),
        )
        texts = self._list_frequent_texts(searches)
        counts = _count_by_user(searches, texts).cache()
        try:
            queries, rewrites = self._sum_queries(counts), _sum_rewrites(counts)
            segments = self._sum_segments(searches, counts)
        finally:
            counts.unpersist()
        is_shown = [pc.field(name).isin(queries["query"]) for name in _PAIR]
        rewrites = _decode_texts(rewrites.filter(is_shown[0] & is_shown[1]), texts, *_PAIR)
        return FailureSums(_decode_texts(queries, texts, "query"), segments, rewrites)

    def _list_frequent_texts(self, searches: DataFrame) -> pa.ChunkedArray:
        """Return the queries that have enough searches to have `min_users` users."""
        # Most queries are unique, so a partial aggregation before the shuffle would not pay.
        counts = searches.select("text").repartition("text").groupBy("text").count()
        frequent = counts.where(F.col("count") >= self.min_users)
        return frequent.orderBy(F.desc("count"), "text").limit(MAX_ROWS).toArrow()["text"]

    def _sum_queries(self, counts: DataFrame) -> pa.Table:
        user_totals = counts.groupBy("user").agg(*_sum_counts(_ATTEMPT_TYPES, "user_"))
        by_user = (
            counts.where(F.col("query").isNotNull())
            .groupBy("user", "query")
            .agg(*_sum_counts(_ATTEMPT_TYPES | _PERIODS))
            .join(user_totals.hint("shuffle_hash"), "user")
            .crossJoin(F.broadcast(counts.agg(*_sum_counts(_ATTEMPT_TYPES, "total_"))))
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

    def _sum_segments(self, searches: DataFrame, counts: DataFrame) -> pa.Table:
        entries = searches.where(~F.col("automated") & F.col("context").isNotNull()).select(
            *("user", "is_recent", "failures"),
            F.lit(1).alias("searches"),
            F.explode("context").alias("name", "value"),
        )
        by_user = (
            entries.unionByName(counts, allowMissingColumns=True)  # for the row of all searches
            .groupBy("user", "name", "value")
            .agg(*_sum_counts(_PERIODS))
        )
        sums = by_user.groupBy("name", "value").agg(*_sum_period_moments())
        sums = sums.where(F.col("recent_users") >= self.min_users)
        return sums.orderBy(F.desc("recent_users"), "name", "value").limit(MAX_ROWS).toArrow()


def _count_by_user(searches: DataFrame, texts: pa.ChunkedArray) -> DataFrame:
    """Return searches and failures by user, query, previous_query, is_rewrite and is_recent.

    A query is an index into `texts`. Any other is null, which merges most rows. `previous_query`
    is also null unless that search failed.
    """
    indices = pa.table({"text": texts, "query": np.arange(len(texts), dtype=np.int32)})
    searches = searches.join(
        F.broadcast(searches.sparkSession.createDataFrame(indices)), "text", "left"
    )
    # The label rules order simultaneous searches by text, and all but the last have no gap.
    tied_text = F.when(F.col("gap_s") == 0, F.col("text")).alias("tied_text")
    in_order = Window.partitionBy("user").orderBy("ts", F.asc_nulls_last("tied_text"))
    failed_query = F.when(F.col("failures") == 1, F.coalesce("query", F.lit(-1)))
    return (
        searches.select("user", "ts", "query", "automated", "is_recent", "failures", tied_text)
        .repartition("user")
        .withColumn("previous", F.lag(failed_query).over(in_order))
        .where(~F.col("automated"))
        .groupBy(
            *("user", "query", "is_recent"),
            F.expr("if(previous >= 0 AND query >= 0, previous, NULL) AS previous_query"),
            F.col("previous").isNotNull().alias("is_rewrite"),
        )
        .agg(F.count("*").alias("searches"), F.sum("failures").alias("failures"))
    )


def _decode_texts(rows: pa.Table, texts: pa.ChunkedArray, *columns: str) -> pa.Table:
    """Return `rows` with `texts` in place of the indices in `columns`."""
    for name in columns:
        rows = rows.set_column(rows.schema.get_field_index(name), name, texts.take(rows[name]))
    return rows


def _sum_rewrites(counts: DataFrame) -> pa.Table:
    return (
        counts.where(F.col("previous_query").isNotNull())
        .groupBy(*_PAIR)
        .agg(
            F.count_distinct("user").alias("users"),
            F.sum("searches").alias("searches"),
            F.sum(F.col("searches") - F.col("failures")).alias("satisfied"),
        )
        .where(F.col("users") >= _MIN_REWRITE_USERS)
        .orderBy(F.desc("users"), *_PAIR)
        .limit(MAX_ROWS)
        .toArrow()
    )


def _sum_counts(conditions: Mapping[str, str], prefix: str = "") -> list[Column]:
    """Return the aggregates <prefix><name>_searches and _failures, for each named SQL condition."""
    return [
        F.expr(f"sum(if({condition}, {count}, 0))").alias(f"{prefix}{name}_{count}")
        for name, condition in conditions.items()
        for count in ("searches", "failures")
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
    for period in _PERIODS:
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
