"""Prometheus metrics. PROMETHEUS_MULTIPROC_DIR must be set before this module is imported."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

REQUESTS = Counter("safro_requests", "Rank requests, by HTTP status.", ["status"])
DECISIONS = Counter("safro_decisions", "Decisions, by the model that made them.", ["model"])
MISSING_SCORES = Counter(
    "safro_missing_scores", "Decisions made without a score that the model reads.", ["objective"]
)
RANK_SECONDS = Histogram(
    "safro_rank_seconds",
    "Time from a valid request's body to its response.",
    buckets=(0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 1),
)
RELOADS = Counter("safro_reloads", "Reloads that changed a deployment or failed.", ["result"])
LOG_RECORDS = Counter("safro_log_records", "Decision log records, by outcome.", ["result"])


@cache
def get_series(counter: Counter, label: str | int) -> Counter:
    """Return `counter.labels(label)`, which costs more than the increment."""
    return counter.labels(label)


def render_metrics() -> bytes:
    """Return the sums over all workers, in Prometheus's text format."""
    registry = CollectorRegistry()
    MultiProcessCollector(registry)
    return generate_latest(registry)
