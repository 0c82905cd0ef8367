"""Simulated searches in which a user's failure rate is the same on every query, unless planted."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from etl.jobs.insights.failure_sums import FailureAggregator, FailureSums
from safro_pipeline.analysis.insights.failures import (
    find_regressions,
    rank_failing_queries,
    select_comparable,
)
from tests.support.search_logs import START, get_day

DAYS, MIN_USERS = 35, 20
PLANTED, REWRITE = "iphnoe case", "iphone case"
AGGREGATOR = FailureAggregator(get_day(DAYS - 7), MIN_USERS, quick_switch_satisfies=True)
_QUERY_COUNT = 2000


def generate_attempts(rng, attempt_count=10_000, failure_rate=0.2):
    """Return first attempts: user_id, ts, query, device, and the probability `rate` of failing.

    Users differ widely in activity and in failure rate, and queries follow Zipf's law.
    """
    user_count = attempt_count // 10
    activity = rng.lognormal(0, 1, user_count)
    users = rng.choice(user_count, attempt_count, p=activity / activity.sum())
    rates = rng.beta(8 * failure_rate, 8 * (1 - failure_rate), user_count)
    return pd.DataFrame(
        {
            "user_id": users.astype(str),
            "ts": START + pd.to_timedelta(rng.integers(0, DAYS * 86_400, attempt_count), "s"),
            "query": np.strings.add(
                "query ", (_QUERY_COUNT ** rng.random(attempt_count)).astype(int).astype(str)
            ),
            "device": np.array(["ios", "android", "web"])[users % 3],
            "rate": rates[users],
        }
    )


def plant_query(attempts, query=PLANTED, search_count=200, factor=2):
    """Give `query` to the first `search_count` attempts, with `factor` times their failure rate."""
    is_planted = np.arange(len(attempts)) < search_count
    return raise_rate(
        attempts.assign(query=attempts["query"].mask(is_planted, query)), is_planted, factor
    )


def raise_rate(attempts, mask, factor):
    return attempts.assign(rate=attempts["rate"].mask(mask, factor * attempts["rate"]))


def mark_recent(attempts):
    return attempts["ts"].dt.date >= AGGREGATOR.recent_from


def simulate_searches(rng, attempts):
    """Return `attempts` with `reformulated`, and a rewrite that satisfies after each failure."""
    attempts = attempts.assign(reformulated=rng.random(len(attempts)) < attempts["rate"])
    failed = attempts[attempts["reformulated"]]
    rewrites = failed.assign(
        ts=failed["ts"] + timedelta(seconds=20),
        query=(failed["query"] + " cheap").replace(f"{PLANTED} cheap", REWRITE),
        reformulated=False,
    )
    return pd.concat([attempts, rewrites], ignore_index=True).drop(columns="rate")


def sum_logs(spark, logs):
    """Return the FailureSums of each of the simulated `logs`, computed by the same Spark jobs.

    The logs share only the overall failure rate, and the row of all searches, which a constant
    context field replaces.
    """
    frames = [log.assign(log=f"{index}:") for index, log in enumerate(logs)]
    labels = spark.createDataFrame(pa.Table.from_pandas(pd.concat(frames, ignore_index=True)))
    sums = AGGREGATOR.sum_failures(
        labels.selectExpr(
            "log || user_id AS user_id",
            "log || query AS normalized_query",
            "map(log || 'device', device, log || 'all', '') AS context",
            *("ts", "to_date(ts) AS day", "reformulated"),
            *("1.0 AS gap_s", "false AS quick_switch", "false AS automated"),
        )
    )
    return [
        FailureSums(
            _select_log(sums.queries, index, "query"),
            _select_log(sums.segments, index, "name"),
            _select_log(sums.rewrites, index, "query", "previous_query"),
        )
        for index in range(len(logs))
    ]


def list_queries(sums):
    return rank_failing_queries(sums.queries, sums.rewrites)


def list_regressions(sums):
    return find_regressions(select_comparable(sums.queries, sums.segments, MIN_USERS))


def _select_log(rows, index, *columns):
    prefix = f"{index}:"
    rows = rows.filter(pc.starts_with(rows[columns[0]], prefix))
    for name in columns:
        texts = pc.utf8_slice_codeunits(rows[name], len(prefix))
        rows = rows.set_column(rows.schema.get_field_index(name), name, texts)
    return rows
