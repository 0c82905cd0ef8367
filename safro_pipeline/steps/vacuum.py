"""Bounding a lake's disk use: compaction, and expiry of old versions, runs and quality results."""

import logging
import re
from collections import Counter, defaultdict
from datetime import UTC, date, datetime, timedelta

from etl.schemas import ALL_TABLES, EXAMPLES, Table
from etl.tables.cleanup import delete_unreferenced_files, trim_delta_log
from etl.tables.commits import LakeSnapshot
from etl.tables.lake import Lake, LakeWriter
from etl.tables.lock import acquire_lock
from safro.lake import storage
from safro.lake.delta_files import read_commit_times
from safro.lake.manifest import Manifest
from safro.lake.registry import RUN_FILE
from safro_pipeline.progress import log_step
from safro_pipeline.retention_settings import RetentionSettings
from safro_pipeline.run_record import RunRegistry
from safro_pipeline.settings import Settings, SettingsDict, resolve_settings
from safro_pipeline.spark import open_spark

logger = logging.getLogger(__name__)

# A task reads whole files and holds several times their size, so compaction keeps them small.
COMPACTED_FILE_BYTES = 16 << 20
_SMALL_FILE_BYTES = COMPACTED_FILE_BYTES // 4
_QUALITY_RESULT_NAME = re.compile(r"\d{8}T\d{6}-(?P<stage>\w+)\.json")
_RUN_ARTIFACT = re.compile(r"\w+\.safetensors|bundle/(manifest\.json|examples\.json|\w+\.onnx)")


def vacuum_lake(lake: Lake, overrides: SettingsDict, min_files: int = 1) -> None:
    """Compact each table where that saves at least `min_files` files, then expire old files.

    Spark starts only if a table needs it.
    """
    with lake.open_writer(allow_foreign_files=True) as writer:
        settings = resolve_settings(lake.read_manifest(), overrides)
        _compact_tables(writer, settings, min_files)
        _expire_files(writer, settings.retention)


def expire_old_files(lake: Lake, overrides: SettingsDict) -> None:
    """Delete the versions, runs and quality results that `[retention]` does not keep. No JVM."""
    with lake.open_writer(allow_foreign_files=True) as writer:
        _expire_files(writer, resolve_settings(lake.read_manifest(), overrides).retention)


def _compact_tables(writer: LakeWriter, settings: Settings, min_files: int) -> None:
    lake, manifest = writer.lake, writer.lake.read_manifest()
    snapshot, versions = LakeSnapshot(lake.location, manifest.tables), dict(manifest.tables)
    tables = [table for table in ALL_TABLES if table in snapshot]
    unpublished = [
        table
        for table in tables
        if max(read_commit_times(lake.get_path(table.name))) != versions[table.name]
    ]
    fragmented = {
        t.name: days for t in tables if (days := _find_fragmented_days(snapshot, t, min_files))
    }
    if not unpublished and not fragmented:
        return
    from etl.tables.maintenance import compact_table, restore_table

    spark = open_spark(lake, settings)
    with log_step("Compacting"):
        for table in unpublished:
            writer.confirm_lock()
            location = lake.get_path(table.name)
            versions[table.name] = restore_table(spark, location, versions[table.name])
        for name, days in fragmented.items():
            writer.confirm_lock()
            versions[name] = compact_table(spark, lake.get_path(name), days, COMPACTED_FILE_BYTES)
    writer.publish(manifest.with_changes(tables=versions))


def _find_fragmented_days(
    snapshot: LakeSnapshot, table: Table, min_files: int
) -> list[date | None]:
    if table is EXAMPLES or table.partitions != ("day",):  # the order of examples matters
        return []
    files = snapshot.list_files(table)
    counts = Counter(file.partition["day"] for file in files if file.size < _SMALL_FILE_BYTES)
    if counts.total() - len(counts) < min_files:
        return []
    return [day for day, file_count in counts.items() if file_count > 1]


def _expire_files(writer: LakeWriter, retention: RetentionSettings) -> None:
    lake = writer.lake
    cutoff = datetime.now(UTC) - timedelta(days=retention.version_days)
    with log_step("Deleting old versions"):
        deleted_run_count = _delete_old_runs(lake, retention.run_count)
        _delete_old_quality_results(lake, retention.quality_result_count)
        manifest = lake.read_manifest()
        first_versions, kept_versions = {}, defaultdict[str, set[int]](set)
        for name, published in manifest.tables.items():
            kept_versions[name] = _find_recent_versions(lake.get_path(name), published, cutoff)
            first_versions[name] = min(kept_versions[name])
        kept_versions[EXAMPLES.name] |= _find_pinned_examples(lake)
        manifest = _publish_expired_examples(writer, manifest, kept_versions[EXAMPLES.name])

        writer.confirm_lock()
        totals = delete_unreferenced_files(lake.location, manifest, kept_versions)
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


def _publish_expired_examples(writer: LakeWriter, manifest: Manifest, kept: set[int]) -> Manifest:
    """Record which runs lose their examples before the files go. Return the manifest."""
    reason = f"`safro vacuum` expired it on {date.today()}"
    runs = RunRegistry(writer.lake.location).list_runs()
    expired = {
        version: manifest.expired.get(version, reason)
        for version in (run.examples_version for run in runs)
        if version not in kept or version in manifest.expired
    }
    if expired != manifest.expired:
        manifest = manifest.with_changes(expired=expired)
        writer.publish(manifest)
    return manifest


def _delete_old_runs(lake: Lake, run_count: int) -> int:
    """Delete all but the newest `run_count` runs and the referenced ones. Return how many."""
    if not (old_runs := lake.registry.list_runs()[:-run_count]):
        return 0
    with acquire_lock(lake.get_path("models")):  # so that none is promoted meanwhile
        referenced = lake.registry.read_promotion_state().referenced_run_ids
        run_ids = [run.run_id for run in old_runs if run.run_id not in referenced]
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
