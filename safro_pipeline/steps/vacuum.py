"""Bounding a lake's disk use: compaction, and expiry of old versions, runs and quality results."""

import logging
import re
from collections import defaultdict
from datetime import UTC, date, datetime, timedelta

from etl.jobs.compaction import compact_days, find_fragmented_days
from etl.schemas import ALL_TABLES, EXAMPLES
from etl.tables.cleanup import trim_delta_log
from etl.tables.lake import Lake
from etl.tables.lock import acquire_lock
from safro.lake import storage
from safro.lake.delta_files import read_commit_times
from safro.lake.registry import RUN_FILE
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.retention_settings import RetentionSettings
from safro_pipeline.run_record import RunRegistry

logger = logging.getLogger(__name__)

_QUALITY_RESULT_NAME = re.compile(r"\d{8}T\d{6}-(?P<stage>\w+)\.json")
_RUN_ARTIFACT = re.compile(r"\w+\.safetensors|bundle/(manifest\.json|examples\.json|\w+\.onnx)")


def vacuum_lake(context: StepContext, min_files: int = 1) -> None:
    """Compact each table where that saves at least `min_files` files, then expire old files.

    Spark starts only if a table needs it.
    """
    with context.lock_lake(allow_foreign_files=True) as transaction:
        for table in ALL_TABLES:
            if days := find_fragmented_days(transaction.snapshot, table, min_files):
                spark = context.open_spark()
                with log_step(f"Compacting {table.name}"):
                    transaction.confirm_lock()
                    compact_days(spark, context.lake.get_path(table.name), days)
        transaction.reconcile_tables()
        context.use_manifest(transaction.published)
        _expire_files(context)


def expire_old_files(context: StepContext) -> None:
    """Delete the versions, runs and quality results that `[retention]` does not keep. No JVM."""
    with context.lock_lake(allow_foreign_files=True):
        _expire_files(context)


def _expire_files(context: StepContext) -> None:
    lake, manifest, retention = context.lake, context.manifest, context.settings.retention
    cutoff = datetime.now(UTC) - timedelta(days=retention.version_days)
    with log_step("Deleting old versions"):
        deleted_run_count = _delete_old_runs(lake, retention)
        _delete_old_quality_results(lake, retention.quality_result_count)
        first_versions, kept_versions = {}, defaultdict[str, set[int]](set)
        for name, published in manifest.tables.items():
            kept_versions[name] = _find_recent_versions(lake.get_path(name), published, cutoff)
            first_versions[name] = min(kept_versions[name])
        kept_versions[EXAMPLES.name] |= _find_pinned_examples(lake)
        _publish_expired_examples(context, kept_versions[EXAMPLES.name])
        totals = context.transaction.expire_versions(kept_versions, cutoff)
        for name, first_version in first_versions.items():
            trim_delta_log(lake.get_path(name), first_version, kept_versions[name])
    logger.info(
        f"Deleted {totals.file_count:,} data files ({totals.byte_count / 1e6:,.1f} MB) and "
        f"{deleted_run_count:,} runs. Versions current after {cutoff:%Y-%m-%d %H:%M} UTC were kept."
    )


def _find_recent_versions(location: str, published: int, cutoff: datetime) -> set[int]:
    """Return `published`, the commits after it, and those that were replaced after `cutoff`."""
    times = read_commit_times(location)
    recent = {version for version in times if times.get(version + 1, cutoff) > cutoff}
    return {published, *recent, *(version for version in times if version > published)}


def _find_pinned_examples(lake: Lake) -> set[int]:
    """Return the `examples` versions of the newest run and of those served now or next."""
    runs, state = RunRegistry(lake.location).list_runs(), lake.registry.read_promotion_state()
    run_ids = (state.promoted, state.previous, state.canary, state.awaiting_approval)
    return {run.examples_version for run in runs if run.run_id in run_ids or run is runs[-1]}


def _publish_expired_examples(context: StepContext, kept: set[int]) -> None:
    """Record which runs lose their examples before the files go."""
    reason = f"`safro vacuum` expired it on {date.today()}"
    manifest, runs = context.manifest, RunRegistry(context.lake.location).list_runs()
    expired = {
        version: manifest.expired.get(version, reason)
        for version in (run.examples_version for run in runs)
        if version not in kept or version in manifest.expired
    }
    if expired != manifest.expired:
        context.publish_manifest(manifest.with_changes(expired=expired))


def _delete_old_runs(lake: Lake, retention: RetentionSettings) -> int:
    """Delete the runs that `retention` does not keep, and return their number."""
    if not (old_runs := lake.registry.list_runs()[: -retention.run_count]):
        return 0
    cutoff = datetime.now(UTC) - timedelta(days=retention.withdrawn_days)
    with acquire_lock(lake.get_path("models")):  # so that none is promoted meanwhile
        state = lake.registry.read_promotion_state()
        kept = state.find_withdrawn_models(cutoff).union(
            state.referenced_run_ids, retention.pinned_runs
        )
        run_ids = [run.run_id for run in old_runs if run.run_id not in kept]
        for run_id in run_ids:
            directory = lake.registry.get_run_path(run_id)
            storage.delete_files(
                file
                for file, _ in storage.walk_files(directory)
                if _RUN_ARTIFACT.fullmatch(file.removeprefix(f"{directory}/"))
            )
            # Last, so that the next call finishes a deletion that was interrupted.
            storage.delete_files([storage.join_path(directory, RUN_FILE)])
    return len(run_ids)


def _delete_old_quality_results(lake: Lake, result_count: int) -> None:
    directory, files_by_stage = lake.get_path("quality", "past"), defaultdict(list)
    for name in storage.list_names(directory):
        if match := _QUALITY_RESULT_NAME.fullmatch(name):
            files_by_stage[match["stage"]].append(storage.join_path(directory, name))
    storage.delete_files(f for files in files_by_stage.values() for f in files[:-result_count])
