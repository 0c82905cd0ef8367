"""Migrating a format 1 lake to format 2, which the first writing command does."""

import logging
from functools import partial
from typing import TYPE_CHECKING

from etl.tables.lake import LakeWriter
from safro.lake.manifest import LAKE_FORMAT, Manifest
from safro_pipeline.progress import log_step
from safro_pipeline.settings import Settings, SettingsDict, merge_settings, resolve_settings

if TYPE_CHECKING:
    from etl.jobs.label.update import LakeUpdate, UpdateContext

logger = logging.getLogger(__name__)

_FORMAT_1_MIN_COSINE = 0.19  # the default of labels.min_cosine in format 1


def migrate_lake(writer: LakeWriter, overrides: SettingsDict) -> None:
    """If the lake has format 1, normalise its stored rows, relabel it, and publish format 2.

    The migration is one ordinary publication: after a crash the lake is still format 1.
    """
    published = writer.lake.find_manifest()
    if published is None or published.format_version == LAKE_FORMAT:
        return

    from safro_pipeline.steps.updating import commit_update

    logger.info(f"Migrating the lake from format {published.format_version} to {LAKE_FORMAT}.")
    # Format 1 counted weights inexactly. Every event is rewritten, and so counted again.
    manifest = published.with_changes(format_version=LAKE_FORMAT, weight_counts=())
    manifest = _upgrade_label_settings(manifest, overrides)
    # A new label definition in `overrides` is for the command's own --restate to apply.
    others = {key: value for key, value in overrides.items() if key not in ("timezone", "labels")}
    settings = resolve_settings(manifest, others)
    stage = partial(_stage_migration, settings)
    manifest = commit_update(writer, manifest, settings, "migrate", stage, restate=True)
    writer.publish(manifest)
    before, after = (sum(day.searches for day in m.days.values()) for m in (published, manifest))
    logger.info(f"The lake had {before:,} searches, and has {after:,} under the current rules.")


def _upgrade_label_settings(manifest: Manifest, overrides: SettingsDict) -> Manifest:
    """Return `manifest` with today's default `min_cosine`, unless the user chose the old one."""
    stored = manifest.settings["labels"]["min_cosine"]
    if stored != _FORMAT_1_MIN_COSINE or overrides.get("labels", {}).get("min_cosine") == stored:
        return manifest
    upgrade = {"labels": {"min_cosine": Settings().labels.min_cosine}}
    return manifest.with_changes(settings=merge_settings(manifest.settings, upgrade))


def _stage_migration(settings: Settings, context: UpdateContext) -> LakeUpdate:
    from etl.jobs.forget.denylist import Denylist
    from etl.jobs.label.ingestion import StagedInputs
    from etl.jobs.label.update import ROW_TABLES, compute_update
    from etl.jobs.migration import upgrade_rows
    from etl.tables.staging import rewrite_files
    from safro_pipeline.steps.updating import stage_denylist

    published = context.manifest
    assert published.through is not None
    denylist = Denylist.read(context.snapshot.lake, published)
    files = {table.name: context.snapshot.list_files(table) for table in ROW_TABLES}
    with log_step("Normalising stored rows and relabelling"):
        edit = partial(upgrade_rows, settings.input.anonymous_ids, denylist)
        rewrite = rewrite_files(context.spark, context.create_stager(), files, edit)
        update = compute_update(
            context, rewrite, StagedInputs.merge_parts([]), published.through, True
        )
    return stage_denylist(context, update, denylist) if denylist else update
