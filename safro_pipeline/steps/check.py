"""Validating a published lake, and checking its newest day for drift."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date, timedelta
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from etl.engine.tasks import plan_tasks, run_tasks
from etl.jobs.metrics.daily_metrics import DailyMetric, compute_daily_metrics
from etl.jobs.metrics.day_totals import DayTotalsReader
from etl.schemas import EVENTS, LABELS, SEARCHES, TABLES, USER_DAYS, Table
from etl.tables.data_files import iter_data_file, merge_batches
from etl.tables.snapshot import LakeSnapshot
from expectations.rules import KEY_RULE, LabelPeriod, count_duplicate_keys, count_violations
from safro.lake.delta_files import DataFile
from safro.lake.manifest import Manifest
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.rollout.history import find_allocation_change_days
from safro_pipeline.settings import Settings
from safro_pipeline.steps.validation import (
    TableAudit,
    get_label_period,
    preload_validation,
    store_results,
    validate_tables,
)

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

logger = logging.getLogger(__name__)

type Partition = tuple[Table, list[DataFile]]


def check_lake(context: StepContext, days: int | None = None) -> None:
    """Validate the newest `days` days, or all, and raise QualityError on a failure or on drift."""
    lake, manifest, settings = context.lake, context.manifest, context.settings
    through = manifest.through
    assert through is not None
    preload_validation()
    spark = context.open_spark()
    snapshot = LakeSnapshot(lake.location, manifest.tables)

    with log_step("Validating the published tables"):
        first_day = through - timedelta(days=days - 1) if days else date.min
        audits = _audit_tables(spark, snapshot, manifest, settings, first_day)
    with log_step(f"Comparing {through} with its history"):
        metrics = _read_daily_metrics(spark, snapshot, manifest, settings)

    from expectations.data_docs import write_data_docs
    from expectations.drift import build_drift_suite

    gate = validate_tables(spark, lake, manifest, settings, audits)
    is_thin = through not in manifest.days or manifest.days[through].thin
    change_days = find_allocation_change_days(lake.registry.read_promotion_state())
    gate.run_suite(build_drift_suite(metrics, is_thin, settings.quality, change_days))
    store_results(gate, lake, "check", manifest)
    page = write_data_docs(gate.validations, lake.get_path("quality", "docs"))
    gate.require_success(f"Data Docs: {page}")
    logger.info(f"All {len(gate.results)} expectations pass. Data Docs: {page}")


def _audit_tables(
    spark: SparkSession,
    snapshot: LakeSnapshot,
    manifest: Manifest,
    settings: Settings,
    first_day: date,
) -> list[TableAudit]:
    """Return each table's violation counts from `first_day`, with the manifest's row counts."""
    tables = [table for table in TABLES.values() if table in snapshot]
    files, partitions = defaultdict(list), defaultdict(list)
    for table in tables:
        for file in snapshot.list_files(table):
            if (file.partition.get("day") or date.max) >= first_day:
                files[table.name].append(file)
                partitions[table.name, *file.partition.values()].append(file)
    items = [(TABLES[name], members) for (name, *_), members in partitions.items()]
    sizes = [sum(file.size for file in members) for _, members in items]
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    function = partial(_count_partition_violations, get_label_period(manifest, settings))
    for results in run_tasks(spark, function, plan_tasks(spark, items, sizes)):
        for name, partition_counts in results:
            counts[name].update(partition_counts)

    days = [stats for day, stats in manifest.days.items() if day >= first_day]
    search_count = sum(stats.searches for stats in days)
    expected = {  # None fails an empty table
        EVENTS.name: sum(n for day, n in manifest.event_days.items() if day >= first_day) or None,
        SEARCHES.name: search_count or None,
        LABELS.name: search_count or None,
        USER_DAYS.name: sum(stats.users for stats in days) or None,
    }
    return [
        TableAudit(
            table,
            counts[table.name],
            [file.location for file in files[table.name]],
            expected.get(table.name, sum(file.rows for file in files[table.name])),
            first_day,
        )
        for table in tables
    ]


def _count_partition_violations(
    period: LabelPeriod, partitions: Sequence[Partition]
) -> list[tuple[str, Counter[str]]]:
    """Return the counts of each partition. Only its key columns are in memory at once."""
    results = []
    for table, files in partitions:
        counts, keys = Counter[str](), []
        for rows in merge_batches(batch for file in files for batch in iter_data_file(table, file)):
            counts.update(count_violations(table, rows, period, check_key=False))
            keys.append(rows.select(table.key))
        counts[KEY_RULE] = count_duplicate_keys(pa.concat_tables(keys)) if keys else 0
        results.append((table.name, counts))
    return results


def _read_daily_metrics(
    spark: SparkSession, snapshot: LakeSnapshot, manifest: Manifest, settings: Settings
) -> list[DailyMetric]:
    """Return the metrics of the newest day and its history, thin days excluded."""
    assert manifest.through is not None
    first_day = manifest.through - timedelta(days=settings.quality.history_days)
    days = [day for day, stats in manifest.days.items() if day >= first_day and not stats.thin]
    if manifest.through not in days:
        return []
    window_s = settings.input.attribution_window_s
    totals = DayTotalsReader(spark, snapshot, manifest.objectives, window_s).read_totals(days)
    return list(compute_daily_metrics(manifest, totals))
