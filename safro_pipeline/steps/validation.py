"""Validating tables with Great Expectations, and storing the results in the lake."""

import importlib
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import partial
from typing import TYPE_CHECKING

from etl.engine.exchange import reduce_by_key
from etl.engine.tasks import Stage, plan_tasks
from etl.labels.calendar import Calendar
from etl.schemas import Table
from etl.tables.data_files import COMPRESSION_RATIO, read_data_files
from etl.tables.lake import Lake
from etl.tables.snapshot import LakeUpdate
from expectations.results import ValidationRecord, write_validation
from expectations.rules import LabelPeriod, count_violations
from safro.lake.delta_files import DataFile
from safro.lake.manifest import Manifest
from safro_pipeline.context import StepContext
from safro_pipeline.settings import Settings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from expectations.gate import QualityGate


@dataclass(frozen=True)
class TableAudit:
    """What tasks counted in some data files of one table, which may be uncommitted."""

    table: Table
    counts: Counter[str]  # the sum of `count_violations` over the files
    locations: Sequence[str]  # of the files, which custom expectations read
    expected_row_count: int | None  # as another stage counted it; None: any number but 0
    first_day: date = date.min  # for `labels`, the files cover every day from this one


def get_label_period(manifest: Manifest, settings: Settings) -> LabelPeriod:
    """Return `through` and the days with known retention, as the manifest implies them."""
    through = manifest.through or date.min
    user_counts = {day: stats.users for day, stats in manifest.days.items()}
    calendar = Calendar(user_counts, through, settings.labels)
    return LabelPeriod(through, tuple(filter(calendar.has_known_retention, manifest.days)))


def preload_validation() -> None:
    """Import Great Expectations in a thread, while the caller waits for the JVM."""
    import pyspark.sql  # noqa: F401  (both threads need it, and must not race to import it)

    threading.Thread(target=importlib.import_module, args=("expectations.gate",)).start()


def require_valid_update(context: StepContext, stage: str, update: LakeUpdate) -> None:
    """Validate the staged files, store the results under `stage`, and raise QualityError if bad."""
    from expectations.suites import build_accounting_suite

    spark, lake, manifest = context.open_spark(), context.lake, update.manifest
    period = get_label_period(manifest, context.settings)

    def count_file(item: tuple[Table, DataFile]) -> tuple[str, Counter[str]]:
        table, file = item
        return table.name, count_violations(table, read_data_files(table, [file]), period)

    changes = [change for change in update.changes if change.added or change.expected_row_count]
    items = [(change.table, file) for change in changes for file in change.added]
    tasks = plan_tasks(spark, items, [COMPRESSION_RATIO * file.size for _, file in items])
    counts = reduce_by_key(
        Stage.from_items(spark, tasks).flat_map(partial(map, count_file)),
        lambda _, parts: sum(parts, Counter[str]()),
    )
    audits = [
        TableAudit(
            change.table,
            counts.get(change.table.name, Counter()),
            [file.location for file in change.added],
            change.expected_row_count,
            change.first_day,
        )
        for change in changes
    ]
    gate = validate_tables(spark, lake, manifest, context.settings, audits)
    if update.row_sums:
        gate.run_suite(build_accounting_suite(update.row_sums))
    store_results(gate, lake, stage, manifest)
    gate.require_success("Nothing was published.")


def validate_tables(
    spark: SparkSession,
    lake: Lake,
    manifest: Manifest,
    settings: Settings,
    audits: Sequence[TableAudit],
) -> QualityGate:
    """Return a gate with the results of each table's built-in and custom expectations."""
    from etl.engine.connectors import to_spark_path
    from expectations.gate import QualityGate
    from expectations.suites import Suite, build_custom_expectations, build_table_suite

    gate = QualityGate()
    for audit in audits:
        table = audit.table
        # Every search but the last of a user's day has a gap.
        min_gap_count = sum(
            stats.searches - stats.users
            for day, stats in manifest.days.items()
            if day >= audit.first_day
        )
        gate.run_suite(
            build_table_suite(table, audit.counts, audit.expected_row_count, min_gap_count)
        )
        custom = build_custom_expectations(table, settings.quality.expectations)
        if custom and audit.locations:
            reader = spark.read.schema(table.ddl)
            reader = reader.option("basePath", to_spark_path(lake.get_path(table.name)))
            rows = reader.parquet(*map(to_spark_path, audit.locations))
            gate.run_suite(Suite(f"{table.name}_custom", table.name, rows, custom))
    return gate


def store_results(gate: QualityGate, lake: Lake, stage: str, manifest: Manifest) -> None:
    """Write the gate's results to quality/<stage>.json."""
    record = ValidationRecord(
        at=datetime.now(UTC).replace(microsecond=0),
        through=manifest.through,
        success=all(result.success for result in gate.results),
        results=gate.results,
    )
    write_validation(lake.location, stage, record)
