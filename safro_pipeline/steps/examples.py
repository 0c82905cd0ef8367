"""Publishing `examples`, and the `history` that serving needs to match them."""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from safro.errors import InsufficientDataError, SettingsError
from safro.fusion_settings import MAX_OBJECTIVES, MIN_OBJECTIVES
from safro.lake.example_records import ExampleDay, merge_exclusions
from safro.lake.manifest import Manifest
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.settings import Settings, attach_settings
from safro_pipeline.steps.feedback import measure_feedback, resolve_feedback_rules
from safro_pipeline.steps.migrate import migrate_lake
from safro_pipeline.steps.readiness import (
    attach_readiness,
    describe_exclusion,
    find_training_blocker,
)

if TYPE_CHECKING:
    from etl.jobs.examples.sources import ExampleSources
    from etl.jobs.examples.user_features import UserFeatureTable

logger = logging.getLogger(__name__)


def publish_examples(context: StepContext) -> None:
    """Bring `examples` and `history` up to date.

    Spark starts only if they are not, or to look for changes in `user_features.table`.
    Raises InsufficientDataError if the log cannot be trained on; see `find_training_blocker`.
    """
    from etl.jobs.examples.sources import ExampleSources

    migrate_lake(context)
    published, settings = context.manifest, context.settings
    _require_scores(published, settings)
    manifest = published if context.is_trial else attach_settings(published, context.overrides)
    manifest = measure_feedback(context, manifest)
    rules = resolve_feedback_rules(context, manifest)
    sources = ExampleSources(manifest, settings.examples, settings.fusion, rules)
    if not sources.list_days():
        raise InsufficientDataError(
            f"No search from {sources.first_day} to {sources.through} has a satisfaction label "
            "yet. A label needs a complete day after the search's own."
        )
    feature_table = None
    if settings.user_features.table:
        feature_table, sources = _open_user_features(context, sources)
    if manifest.examples_source != sources.digest_all():
        manifest = _update_tables(context, sources, feature_table)
    if manifest.settings.get("fusion") != published.settings.get("fusion"):
        manifest = attach_readiness(context, manifest)
    if manifest != published:
        context.publish_manifest(manifest)


def _require_usable_examples(days: Collection[ExampleDay]) -> None:
    if blocker := find_training_blocker([(day.example_count, day.exclusions) for day in days]):
        advice = "`safro label LOG --dry-run` shows the log's readiness; see docs/training.md."
        raise InsufficientDataError("\n".join([blocker, *_describe_exclusions(days), advice]))


def _require_scores(manifest: Manifest, settings: Settings) -> None:
    logged, configured = manifest.objectives, settings.fusion.objectives
    if not logged:
        raise InsufficientDataError(
            "The log has no candidates to rank. Training needs an item_id, a position and a "
            "score_<objective> for each; `safro study` and `safro report` work without them."
        )
    if not configured:
        raise SettingsError(
            f"The log has scores for {', '.join(logged)}. Training needs {MIN_OBJECTIVES} to "
            f"{MAX_OBJECTIVES} objectives, named in fusion.objectives."
        )
    if missing := [name for name in configured if name not in logged]:
        raise SettingsError(
            f"fusion.objectives names {', '.join(missing)}, but the log has scores only for "
            f"{', '.join(logged)}."
        )


def _open_user_features(
    context: StepContext, sources: ExampleSources
) -> tuple[UserFeatureTable, ExampleSources]:
    """Return the team's own table, and `sources` with its feature names and digests."""
    from etl.jobs.examples.user_features import UserFeatureTable

    settings, spark = context.settings, context.open_spark()
    with log_step("Reading user features"):
        table = UserFeatureTable.read(spark, settings.user_features, settings.input.anonymous_ids)
        digests = table.digest_days(sources.get_history_days(sources.first_day)[0], sources.through)
    logger.info(f"  Features through {max(digests)}: {', '.join(table.names)}.")
    return table, replace(sources, user_feature_names=table.names, user_feature_digests=digests)


def _update_tables(
    context: StepContext, sources: ExampleSources, feature_table: UserFeatureTable | None
) -> Manifest:
    """Stage, validate and commit the changes, and return the manifest that publishes them."""
    from etl.jobs.examples.update import ExamplesUpdater
    from etl.tables.snapshot import LakeUpdate
    from safro_pipeline.steps.validation import preload_validation

    preload_validation()
    spark, transaction = context.open_spark(), context.transaction
    updater = ExamplesUpdater(
        spark, transaction.snapshot, sources, transaction.file_writer, feature_table
    )
    with log_step("Building examples"):
        update = updater.stage_changes()
        _require_usable_examples(update.days.values())
    manifest = context.commit_update("examples", LakeUpdate(sources.manifest, update.changes))
    days = update.days.values()
    logger.info(
        f"  {sum(day.example_count for day in days):,} examples on {len(days)} days; rebuilt "
        f"{update.rebuilt_day_count} of those days."
    )
    for line in _describe_exclusions(days):
        logger.info(line)
    layouts, version = manifest.example_layouts, manifest.tables["examples"]
    if not layouts or manifest.get_example_layout(version) != sources.layout:
        layouts = layouts | {version: sources.layout}
    return manifest.with_changes(
        example_days=update.days, examples_source=sources.digest_all(), example_layouts=layouts
    )


def _describe_exclusions(days: Collection[ExampleDay]) -> list[str]:
    exclusions = merge_exclusions(exclusion for day in days for exclusion in day.exclusions)
    return [f"  Left out: {describe_exclusion(exclusion)}" for exclusion in exclusions]
