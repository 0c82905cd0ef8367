"""The transaction around an update of the label tables: stage, validate, commit."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from etl.jobs.forget.denylist import Denylist
from etl.jobs.label.staged_results import delete_drafts
from etl.jobs.label.update import LakeUpdate, StagedChange, UpdateContext
from etl.labels.relatedness import prepare_relatedness
from etl.schemas import FORGOTTEN
from etl.tables.commits import LakeSnapshot, TableChange
from etl.tables.data_files import DataFileWriter
from etl.tables.lake import LakeWriter
from etl.tables.staging import RowValidator
from expectations.rules import count_violations
from safro.errors import SettingsError
from safro.lake.manifest import Manifest
from safro_pipeline.progress import log_step
from safro_pipeline.settings import Settings
from safro_pipeline.spark import open_spark, preload_module
from safro_pipeline.steps.validation import TableAudit, get_label_period, require_valid_tables


def commit_update(
    writer: LakeWriter,
    published: Manifest,
    settings: Settings,
    stage: str,
    stage_update: Callable[[UpdateContext], LakeUpdate],
    *,
    inputs: Sequence[str] = (),
    restate: bool = False,
    extra_changes: Sequence[TableChange] = (),
) -> Manifest:
    """Run `stage_update`, validate and commit its files, and return the manifest to publish.

    If anything fails before the commit, the staged files are deleted.

    Args:
        writer: Holds the lake's lock.
        published: The manifest that the update starts from.
        settings: The resolved settings.
        stage: The name under which the validation results are stored.
        stage_update: Stages the changes.
        inputs: Other locations that Spark must be able to read.
        restate: Accept another relatedness model than the one that labelled the lake.
        extra_changes: Changes of other tables, which are committed along with the update.
    """
    lake = writer.lake
    preload_module("expectations.gate")
    spark = open_spark(lake, settings, inputs)
    relatedness = prepare_relatedness(spark, settings.labels)
    if published.relatedness not in (None, relatedness.fingerprint) and not restate:
        raise SettingsError(
            f"The files of labels.model={settings.labels.model} differ from those that labelled "
            "this lake. Restore them, or relabel with `safro label --restate`."
        )
    context = UpdateContext(
        spark,
        published,
        LakeSnapshot(lake.location, published.tables),
        DataFileWriter(lake.location),
        settings.timezone,
        settings.labels,
        relatedness,
        partial(_create_validator, settings),
    )
    try:
        update = stage_update(context)
        audits = [
            TableAudit(
                staged.change.table,
                staged.validation_counts,
                [file.location for file in staged.change.added],
                staged.expected_row_count,
                staged.first_day,
            )
            for staged in update.changes
        ]
        with log_step("Validating"):
            require_valid_tables(
                spark, lake, stage, update.manifest, settings, audits, update.row_sums
            )
    except BaseException:
        context.file_writer.delete_staged_files()
        raise
    finally:
        delete_drafts(lake.location)
    writer.confirm_lock()
    with log_step("Committing"):
        changes = [*(staged.change for staged in update.changes), *extra_changes]
        versions = context.snapshot.commit_changes(changes)
    return update.manifest.with_changes(tables=versions)


def stage_denylist(context: UpdateContext, update: LakeUpdate, denylist: Denylist) -> LakeUpdate:
    """Return `update` with a change that overwrites the table `forgotten` with `denylist`."""
    change = denylist.stage_change(context.snapshot, context.file_writer)
    counts = count_violations(FORGOTTEN, denylist.to_rows())
    return replace(update, changes=[*update.changes, StagedChange(change, counts, len(denylist))])


def _create_validator(settings: Settings, manifest: Manifest) -> RowValidator:
    return partial(count_violations, period=get_label_period(manifest, settings))
