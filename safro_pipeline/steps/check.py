"""Validating a published lake, and checking its newest day for drift."""

import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from typing import TYPE_CHECKING

from etl.jobs.metrics.daily_metrics import DailyMetric, compute_daily_metrics
from etl.jobs.metrics.day_totals import DayTotalsReader
from etl.schemas import EVENTS, EXAMPLES, LABELS, SEARCHES, TABLES, USER_DAYS, Table
from etl.tables.scan import read_table
from etl.tables.snapshot import LakeSnapshot
from safro.lake.manifest import Manifest
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.rollout.history import find_allocation_change_days
from safro_pipeline.steps.feedback import measure_feedback
from safro_pipeline.steps.rescaling import describe_acceptance, get_served_scores
from safro_pipeline.steps.validation import (
    find_window,
    get_expected_totals,
    get_file_day,
    preload_validation,
    store_results,
)

if TYPE_CHECKING:
    from great_expectations.core import ExpectationValidationResult
    from pyspark.sql import DataFrame

    from expectations.gate import QualityGate

logger = logging.getLogger(__name__)

_CONCURRENT_TABLES = 4


def check_lake(context: StepContext, days: int | None = None) -> None:
    """Validate the newest `days` days, or all, and raise QualityError on a failure or on drift."""
    lake, manifest, settings = context.lake, context.manifest, context.settings
    through = manifest.through
    assert through is not None
    preload_validation()
    context.open_spark()
    snapshot = LakeSnapshot(lake.location, manifest.tables)

    from expectations.data_docs import write_data_docs
    from expectations.drift import build_drift_suite, find_drifted_scores

    with log_step("Validating the published tables"):
        gate = _validate_tables(context, snapshot, days)
    with log_step(f"Comparing {through} with its history"):
        metrics = _read_daily_metrics(context, snapshot)
    is_thin = through not in manifest.days or manifest.days[through].thin
    change_days = find_allocation_change_days(context.promotion_state)
    change_days |= set(manifest.rescalings.values())  # a score's scale changes the ranking too
    gate.run_suite(*build_drift_suite(metrics, is_thin, settings.quality, change_days))
    store_results(gate, context, "check", manifest)
    page = write_data_docs(gate.validations, lake.get_path("quality", "docs"))
    drift_days = find_drifted_scores(metrics, gate.results)
    advice = f"\n{describe_acceptance(context, drift_days)}" if drift_days else ""
    gate.require_success(f"Data Docs: {page}{advice}")
    passed_count = sum(result.success for result in gate.results)
    logger.info(
        f"{passed_count} of {len(gate.results)} expectations pass. Data Docs: {page}{advice}"
    )


def _validate_tables(context: StepContext, snapshot: LakeSnapshot, days: int | None) -> QualityGate:
    """Return a gate with the results of each table's built-in and custom expectations."""
    from expectations.custom import build_custom_expectations, run_custom_expectations
    from expectations.gate import QualityGate
    from expectations.tables import TableFiles, conform_frame, filter_days, validate_frame

    gate, manifest, settings = QualityGate(), context.manifest, context.settings
    custom, window = build_custom_expectations(settings.quality), find_window(manifest, settings)
    spark, tables = context.open_spark(), [table for table in TABLES.values() if table in snapshot]

    def validate_table(table: Table) -> tuple[list[ExpectationValidationResult], DataFrame]:
        first_day = _find_first_day(manifest, table, days)
        files = [file for file in snapshot.list_files(table) if get_file_day(file) >= first_day]
        row_count = _count_expected_rows(manifest, table, first_day, sum(f.rows for f in files))
        expected = get_expected_totals(manifest, settings, row_count, first_day)
        rows = read_table(spark, snapshot, table)
        return validate_frame(
            TableFiles(table, files, expected), filter_days(rows, first_day)
        ), rows

    # Replaying a Delta log and planning a query use one core.
    with ThreadPoolExecutor(_CONCURRENT_TABLES) as pool:
        validated = list(pool.map(validate_table, tables))
    for table, (results, rows) in zip(tables, validated, strict=True):
        gate.add_results(table.name, table.name, results)
        if expectations := custom.get(table.name):
            first_day = _find_first_day(manifest, table, days)
            rows = filter_days(conform_frame(table, rows), min(first_day, window.first_day))
            file_days = map(get_file_day, snapshot.list_files(table))
            has_earlier_rows = any(first_day <= day < window.first_day for day in file_days)
            run_custom_expectations(gate, table, expectations, rows, window, has_earlier_rows)
    return gate


def _find_first_day(manifest: Manifest, table: Table, days: int | None) -> date:
    """Return the first of the newest `days` days of `table`, or `date.min` for all of them."""
    last_day = max(manifest.example_days, default=None) if table == EXAMPLES else manifest.through
    return last_day - timedelta(days=days - 1) if days and last_day else date.min


def _count_expected_rows(
    manifest: Manifest, table: Table, first_day: date, logged_row_count: int
) -> int | None:
    """Return the manifest's count from `first_day` on, if it has one, or else the Delta log's.

    None fails a table that must not be empty.
    """
    search_counts = {day: stats.searches for day, stats in manifest.days.items()}
    counts = {
        EVENTS.name: manifest.event_days,
        SEARCHES.name: search_counts,
        LABELS.name: search_counts,
        USER_DAYS.name: {day: stats.users for day, stats in manifest.days.items()},
    }.get(table.name)
    if counts is None:
        return logged_row_count
    return sum(count for day, count in counts.items() if day >= first_day) or None


def _read_daily_metrics(context: StepContext, snapshot: LakeSnapshot) -> list[DailyMetric]:
    """Return the metrics of the newest day and its history, thin days excluded."""
    manifest, settings = measure_feedback(context, context.manifest), context.settings
    assert manifest.through is not None
    first_day = manifest.through - timedelta(days=settings.quality.history_days)
    days = [day for day, stats in manifest.days.items() if day >= first_day and not stats.thin]
    if manifest.through not in days:
        return []
    totals = DayTotalsReader(context.open_spark(), snapshot, manifest.objectives).read_totals(days)
    used_scores = set(settings.fusion.objectives).union(*get_served_scores(context).values())
    unused_scores = set(manifest.objectives) - used_scores if used_scores else set()
    return list(compute_daily_metrics(manifest, totals, unused_scores))
