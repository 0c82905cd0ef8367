"""Validating staged files with Great Expectations, and storing the results in the lake."""

import gc
import importlib
import sys
import threading
from datetime import UTC, date, datetime, timedelta
from typing import TYPE_CHECKING

from etl.labels.calendar import Calendar
from etl.tables.snapshot import LakeUpdate, TableChange, exclude_files
from expectations.results import ValidationRecord, write_validation
from safro.lake.delta_files import DataFile
from safro.lake.example_shards import get_shard_day
from safro.lake.manifest import Manifest
from safro_pipeline.context import StepContext
from safro_pipeline.settings import Settings

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from expectations.custom import Window
    from expectations.gate import QualityGate
    from expectations.suites import ExpectedTotals

_CUSTOM_STAGES = ("label", "examples")  # a user's expectation must not block a deletion


def preload_validation() -> None:
    """Import Great Expectations in a thread, while the caller waits for the JVM."""
    import pyspark.sql  # noqa: F401  (both threads need it, and must not race to import it)

    def import_gate() -> None:
        importlib.import_module("expectations.gate")
        gc.freeze()  # collecting its modules at exit would take 2 s

    if "expectations.gate" not in sys.modules:
        threading.Thread(target=import_gate).start()


def require_valid_update(context: StepContext, stage: str, update: LakeUpdate) -> None:
    """Validate the staged files, store the results under `stage`, and raise QualityError if bad."""
    from expectations.custom import build_custom_expectations, run_custom_expectations
    from expectations.gate import QualityGate
    from expectations.suites import build_accounting_suite
    from expectations.tables import TableFiles, validate_files

    gate, manifest, settings = QualityGate(), update.manifest, context.settings
    custom = build_custom_expectations(settings.quality) if stage in _CUSTOM_STAGES else {}
    inputs = [
        TableFiles(
            change.table,
            change.added,
            get_expected_totals(manifest, settings, change.expected_row_count, change.first_day),
        )
        for change in update.changes
        if change.added or change.expected_row_count
    ]
    validate_files(gate, context.open_spark(), inputs)
    if update.row_sums:
        gate.run_suite(*build_accounting_suite(update.row_sums))
    window = find_window(manifest, settings)
    for change in update.changes:
        if expectations := custom.get(change.table.name):
            rows = _read_changed_table(context, change, window.first_day)
            has_earlier_rows = any(get_file_day(file) < window.first_day for file in change.added)
            run_custom_expectations(
                gate, change.table, expectations, rows, window, has_earlier_rows
            )
    store_results(gate, context, stage, manifest)
    gate.require_success("Nothing was published.")


def get_expected_totals(
    manifest: Manifest, settings: Settings, row_count: int | None, first_day: date = date.min
) -> ExpectedTotals:
    """Return what `manifest` implies for the rows from `first_day` on."""
    from expectations.suites import ExpectedTotals

    days = {day: stats for day, stats in manifest.days.items() if day >= first_day}
    calendar = _build_calendar(manifest, settings)
    # Every search but the last of a user's day has a gap.
    gap_count = sum(stats.searches - stats.users for stats in days.values())
    return ExpectedTotals(
        row_count,
        manifest.through or date.min,
        tuple(day for day in days if not calendar.has_known_retention(day)),
        gap_count / max(1, sum(stats.searches for stats in days.values())),
    )


def find_window(manifest: Manifest, settings: Settings) -> Window:
    """Return the window of custom expectations; see `quality.window_days`."""
    from expectations.custom import Window

    calendar = _build_calendar(manifest, settings)
    labelled_day = max(filter(calendar.has_known_retention, manifest.days), default=None)
    last_day = labelled_day or manifest.through or date.max
    return Window(last_day - timedelta(days=settings.quality.window_days - 1), bool(labelled_day))


def get_file_day(file: DataFile) -> date:
    """Return the day of all rows of `file`, or else `date.max`, which every range includes."""
    if "shard" in file.partition:
        return get_shard_day(file.partition["shard"])
    return file.partition.get("day") or date.max


def store_results(gate: QualityGate, context: StepContext, stage: str, manifest: Manifest) -> None:
    """Write the gate's results to quality/<stage>.json."""
    record = ValidationRecord(
        at=datetime.now(UTC).replace(microsecond=0),
        through=manifest.through,
        success=not gate.list_failures(),
        results=gate.results,
    )
    write_validation(context.lake.location, stage, record)


def _build_calendar(manifest: Manifest, settings: Settings) -> Calendar:
    user_counts = {day: stats.users for day, stats in manifest.days.items()}
    return Calendar(user_counts, manifest.through or date.min, settings.labels)


def _read_changed_table(context: StepContext, change: TableChange, first_day: date) -> DataFrame:
    """Return the staged rows, and the published ones from `first_day` on that will remain."""
    from etl.engine.connectors import to_spark_path

    spark, table = context.open_spark(), change.table
    remaining = exclude_files(context.transaction.snapshot.list_files(table), change.removed)
    files = [*change.added, *(file for file in remaining if get_file_day(file) >= first_day)]
    if not files:
        return spark.createDataFrame([], table.ddl)
    base_path = to_spark_path(context.lake.get_path(table.name))
    reader = spark.read.schema(table.ddl).option("basePath", base_path)
    return reader.parquet(*(to_spark_path(file.location) for file in files)).select(*table.columns)
