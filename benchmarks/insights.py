"""python -m benchmarks.insights [--logs N]: how often `safro insights` is right, in simulation."""

import click
import numpy as np

from etl.engine.session import start_spark
from etl.settings import SparkSettings
from tests.support.failure_logs import (
    PLANTED,
    generate_attempts,
    list_queries,
    list_regressions,
    mark_recent,
    plant_query,
    raise_rate,
    simulate_searches,
    sum_logs,
)


def plant_query_regression(attempts):
    attempts = plant_query(attempts, search_count=500, factor=1)
    return raise_rate(attempts, mark_recent(attempts) & (attempts["query"] == PLANTED), 2.5)


def plant_segment_regression(attempts):
    return raise_rate(attempts, mark_recent(attempts) & (attempts["device"] == "web"), 1.5)


# By scenario: the change of a log's attempts, and the events to count.
SCENARIOS = {
    "nothing planted": (
        lambda attempts: attempts,
        {
            "any regression": list_regressions,
            "any significant query": lambda sums: any(q.significant for q in list_queries(sums)),
        },
    ),
    "200 searches fail twice as often": (
        plant_query,
        {"in the top three": lambda sums: PLANTED in [q.query for q in list_queries(sums)[:3]]},
    ),
    "a query with 100 searches a week fails 2.5 times as often this week": (
        plant_query_regression,
        {"flagged": lambda sums: PLANTED in [r.query for r in list_regressions(sums)]},
    ),
    "a third of the users fail 1.5 times as often this week": (
        plant_segment_regression,
        {"flagged": lambda sums: {"device": "web"} in [r.context for r in list_regressions(sums)]},
    ),
}


@click.command()
@click.option("--logs", "log_count", default=100, show_default=True)
@click.option("--attempts", "attempt_count", default=10_000, show_default=True)
@click.option("--failure-rate", default=0.2, show_default=True)
def main(log_count, attempt_count, failure_rate):
    spark, rng = start_spark(SparkSettings(), []), np.random.default_rng(0)
    for scenario, (plant, events) in SCENARIOS.items():
        attempts = (generate_attempts(rng, attempt_count, failure_rate) for _ in range(log_count))
        sums = sum_logs(spark, [simulate_searches(rng, plant(each)) for each in attempts])
        for name, has_occurred in events.items():
            count = sum(bool(has_occurred(each)) for each in sums)
            print(f"{scenario}: {name} in {count} of {log_count} logs", flush=True)


if __name__ == "__main__":
    main()
