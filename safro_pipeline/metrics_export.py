"""Prometheus metrics of the nightly steps, for a textfile collector or a Pushgateway.

Each step replaces two groups: its own, and the lake's, which is read from what is published. So
the steps of a night need not share a process.
"""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import get_args
from urllib.parse import unquote, urlsplit

from prometheus_client import CollectorRegistry, Gauge, push_to_gateway, write_to_textfile
from prometheus_client.exposition import basic_auth_handler

from etl.tables.lake import Lake
from expectations.results import read_validation
from safro.digest import digest_values
from safro.errors import SettingsError
from safro.lake.manifest import DayStats, Manifest
from safro.lake.promotion_state import EventType
from safro_pipeline.rollout.history import get_model_shares
from safro_pipeline.run_record import RunRegistry
from training.evaluation.records import Verdict

logger = logging.getLogger(__name__)

_PUSH_TIMEOUT_S = 10


@contextmanager
def record_step(lake: Lake, step: str) -> Iterator[None]:
    """When the block ends, export its metrics and the lake's to SAFRO_METRICS, if that is set."""
    if not (destination := os.getenv("SAFRO_METRICS")):
        yield
        return
    if not _is_gateway(destination) and not os.path.isdir(destination):
        raise SettingsError("SAFRO_METRICS must be a local directory, or a Pushgateway's URL.")
    start, has_succeeded = time.monotonic(), False
    try:
        yield
        has_succeeded = True
    finally:
        group = _MetricGroup(lake=lake.location, step=step)
        group.add_gauge("step_duration_seconds", "The step's wall time.", time.monotonic() - start)
        group.add_gauge("step_success", "1 if the step succeeded.", has_succeeded)
        group.add_gauge("step_end_timestamp_seconds", "When the step ended.", time.time())
        try:
            group.export_to(destination)
            _collect_lake_metrics(lake).export_to(destination)
        except Exception as error:  # monitoring must neither fail a step nor hide its error
            logger.warning(f"Cannot export metrics to SAFRO_METRICS: {error}")


class _MetricGroup:
    """Gauges that share `labels`, and are replaced together."""

    def __init__(self, **labels: str) -> None:
        self._labels = labels
        self._registry = CollectorRegistry()

    def add_gauge(self, name: str, description: str, value: float) -> None:
        self._create_gauge(name, description).labels(**self._labels).set(value)

    def add_gauges(
        self, name: str, description: str, label: str, values: Mapping[str, float]
    ) -> None:
        gauge = self._create_gauge(name, description, label)
        for key, value in values.items():
            gauge.labels(**self._labels, **{label: key}).set(value)

    def export_to(self, destination: str) -> None:
        if not _is_gateway(destination):
            name = f"safro_{self._labels.get('step', 'lake')}_{digest_values(self._labels)}.prom"
            write_to_textfile(os.path.join(destination, name), self._registry)
            return
        url = urlsplit(destination)
        user, password = (text and unquote(text) for text in (url.username, url.password))
        push_to_gateway(
            url._replace(netloc=url.netloc.rpartition("@")[2]).geturl(),
            job="safro",
            registry=self._registry,
            grouping_key=self._labels,
            timeout=_PUSH_TIMEOUT_S,
            handler=partial(basic_auth_handler, username=user, password=password),
        )

    def _create_gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(name, description, [*self._labels, *labels], "safro", registry=self._registry)


def _is_gateway(destination: str) -> bool:
    return destination.startswith(("http://", "https://"))


def _collect_lake_metrics(lake: Lake) -> _MetricGroup:
    group = _MetricGroup(lake=lake.location)
    validations = {
        stage: record
        for stage in ("label", "check", "examples")
        if (record := read_validation(lake.location, stage))
    }
    group.add_gauges(
        "validation_success",
        "1 if the stage's last validation passed.",
        "stage",
        {stage: record.success for stage, record in validations.items()},
    )
    group.add_gauges(
        "failed_expectations",
        "Expectations that failed in the stage's last validation.",
        "stage",
        {s: sum(not result.success for result in v.results) for s, v in validations.items()},
    )
    if manifest := lake.find_manifest():
        _add_count_metrics(group, manifest)
        _add_model_metrics(group, RunRegistry(lake.location))
    return group


def _add_count_metrics(group: _MetricGroup, manifest: Manifest) -> None:
    for outcome in ("read", "kept", "duplicate", "rejected"):
        counts = {
            name: sum(rows.rejected.values()) if outcome == "rejected" else getattr(rows, outcome)
            for name, rows in manifest.ingest.items()
        }
        group.add_gauges(f"{outcome}_rows", f"Rows of the last label: {outcome}.", "input", counts)
    if manifest.through is None:
        return
    day = manifest.days.get(manifest.through, DayStats())
    start = datetime.fromisoformat(f"{manifest.through}T00:00Z").timestamp()
    group.add_gauge("through_timestamp_seconds", "00:00 UTC of the newest complete day.", start)
    group.add_gauge("day_users", "Users on that day.", day.users)
    group.add_gauge("day_searches", "Searches on that day.", day.searches)
    group.add_gauge("day_reformulated", "Reformulated searches on that day.", day.reformulated)
    if labelled_days := [key for key, stats in manifest.days.items() if stats.labelled]:
        day = manifest.days[max(labelled_days)]
        mean = day.satisfaction_sum / day.labelled
        group.add_gauge("mean_satisfaction", "The mean label of the newest labelled day.", mean)


def _add_model_metrics(group: _MetricGroup, registry: RunRegistry) -> None:
    state, run = registry.read_promotion_state(), registry.find_newest_evaluated_run()
    verdicts = {name: bool(run and run.verdict == name) for name in get_args(Verdict)}
    group.add_gauges("verdict", "1 for the newest evaluated run's verdict.", "verdict", verdicts)
    shares = get_model_shares(state.allocation, state.promoted)
    group.add_gauges("served_share", "The share of users that a model serves.", "model", shares)
    counts = Counter(change.how for change in state.changes)
    changes = {name: counts[name] for name in get_args(EventType)}
    group.add_gauges("serving_changes", "Changes of what is served, so far.", "type", changes)
    group.add_gauge("awaiting_approval", "1 if a run awaits it.", bool(state.awaiting_approval))
