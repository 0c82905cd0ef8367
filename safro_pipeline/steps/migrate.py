"""Migrating a lake to the current format, which the first writing command does."""

import logging
from copy import copy

from safro.lake.manifest import LAKE_FORMAT, Manifest
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.settings import Settings, SettingsDict, merge_settings

logger = logging.getLogger(__name__)

_FORMAT_1_MIN_COSINE = 0.19  # the default of labels.min_cosine in format 1
_FORMAT_2_WINDOW_S = 86_400  # the default of input.attribution_window_s in formats 1 and 2


def migrate_lake(context: StepContext) -> None:
    """If the lake has an earlier format, upgrade its rows, relabel it, and publish LAKE_FORMAT.

    The migration is one ordinary publication: after a crash the lake still has its old format.
    """
    published, overrides = context.published, context.overrides
    if published is None or published.format_version == LAKE_FORMAT:
        return

    from etl.jobs.migration import stage_migration
    from safro_pipeline.steps.relabelling import prepare_update

    logger.info(f"Migrating the lake from format {published.format_version} to {LAKE_FORMAT}.")
    migration = copy(context)
    # A new label definition in `overrides` is for the command's own --restate to apply.
    migration.overrides = {k: v for k, v in overrides.items() if k not in ("timezone", "labels")}
    manifest = published.with_changes(format_version=LAKE_FORMAT)
    if published.format_version == 1:
        manifest = _upgrade_label_settings(manifest, overrides).with_changes(relatedness=None)
    migration.use_manifest(_upgrade_attribution_window(manifest))
    update_context, anonymous_ids = (
        prepare_update(migration),
        migration.settings.input.anonymous_ids,
    )
    with log_step("Upgrading stored rows and relabelling"):
        update = stage_migration(update_context, published.format_version, anonymous_ids)
    context.publish_manifest(manifest := migration.commit_update("migrate", update))
    before, after = (sum(day.searches for day in m.days.values()) for m in (published, manifest))
    logger.info(f"The lake had {before:,} searches, and has {after:,} under the current rules.")


def _upgrade_attribution_window(manifest: Manifest) -> Manifest:
    """Return `manifest` with today's default window in place of the earlier default."""
    if manifest.settings.get("input", {}).get("attribution_window_s") != _FORMAT_2_WINDOW_S:
        return manifest
    upgrade = {"input": {"attribution_window_s": Settings().input.attribution_window_s}}
    return manifest.with_changes(settings=merge_settings(manifest.settings, upgrade))


def _upgrade_label_settings(manifest: Manifest, overrides: SettingsDict) -> Manifest:
    """Return `manifest` with today's default `min_cosine`, unless the user chose the old one."""
    stored = manifest.settings["labels"]["min_cosine"]
    if stored != _FORMAT_1_MIN_COSINE or overrides.get("labels", {}).get("min_cosine") == stored:
        return manifest
    upgrade = {"labels": {"min_cosine": Settings().labels.min_cosine}}
    return manifest.with_changes(settings=merge_settings(manifest.settings, upgrade))
