"""`safro forget`: remove users from a lake, as if their rows had never been ingested."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date

from etl.jobs.forget.denylist import Denylist
from etl.jobs.forget.denylist_scan import extend_denylist, find_matching_days
from etl.jobs.forget.removal import find_versions_with_users, remove_denylisted_rows, remove_users
from etl.schemas import ACTIVITY, EVENTS, FEEDBACK, REJECTS
from safro.errors import InputError
from safro.identity import normalize_id
from safro.lake import layout, storage
from safro_pipeline.analysis.insights.result import read_insights
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.report.page import write_report
from safro_pipeline.run_record import Run, RunRegistry
from safro_pipeline.steps.insights import update_insights
from safro_pipeline.steps.migrate import migrate_lake
from safro_pipeline.steps.relabelling import prepare_update

logger = logging.getLogger(__name__)


def read_user_ids(location: str) -> list[str]:
    """Return the distinct canonical ids in a file of one id per line, optionally CSV-quoted."""
    try:
        text = storage.read_bytes(location).decode("utf-8-sig", errors="replace")
    except FileNotFoundError:
        raise InputError(f"There is no file at {location}.") from None
    if "\ufffd" in text or "\0" in text:  # UTF-16 without a byte order mark is valid UTF-8
        raise InputError(f"{location} is not UTF-8 text. Save it as UTF-8, one id per line.")
    lines = re.split(r"[\r\n]", text)  # splitlines also splits at characters that ids may have
    user_ids = set(filter(None, (normalize_id(_unquote_field(line), ()) for line in lines)))
    if not user_ids:
        raise InputError(f"{location} lists no user.")
    return sorted(user_ids)


def forget_users(context: StepContext, user_ids: Sequence[str]) -> list[str]:
    """Remove and deny `user_ids`. Return a line for each run that was or may be trained on them."""
    lake = context.lake
    with context.lock_lake(allow_foreign_files=True) as transaction:
        migrate_lake(context)
        insights = read_insights(lake.location)
        has_report = storage.path_exists(lake.get_path(layout.REPORT_FILE))
        published, runs = context.manifest, RunRegistry(lake.location).list_runs()
        update_context = prepare_update(context)
        spark, snapshot, writer = (
            update_context.spark,
            transaction.snapshot,
            transaction.file_writer,
        )
        with log_step("Finding the users' rows"):
            denylist = Denylist.read(lake.location, published)
            denylist, events = extend_denylist(spark, snapshot, denylist, user_ids)
            days_by_table = {EVENTS.name: set(events["day"].unique().to_pylist())} | {
                table.name: find_matching_days(spark, snapshot, denylist, table)
                for table in (FEEDBACK, ACTIVITY, REJECTS)
            }
            stored_versions = {run.examples_version for run in runs} - published.expired.keys()
            affected_versions = find_versions_with_users(
                spark, lake.location, stored_versions, user_ids
            )
            removals = remove_users(spark, snapshot, writer, user_ids, published.history_features)
        with log_step("Removing rows and relabelling"):
            update = remove_denylisted_rows(
                update_context, denylist, days_by_table, context.settings.feedback_rules
            )
        changes = [*update.changes, denylist.stage_change(snapshot, writer)]
        update = replace(update, changes=changes, removals=removals)
        manifest = context.commit_update("forget", update)
        reason = f"`safro forget` removed it on {date.today()}, since it held a forgotten user"
        context.publish_manifest(
            manifest.with_changes(
                expired=published.expired | dict.fromkeys(affected_versions, reason),
                forget_pending=True,
                forget_kept_examples=tuple(sorted(stored_versions - affected_versions)),
            )
        )
        with log_step("Deleting old versions"):
            transaction.finish_forget()
    user_count = len(events["user_id"].unique())
    logger.info(f"Forgot {len(user_ids):,} users, of whom {user_count:,} had events in the lake.")
    if insights:
        context.add_overrides({"evaluation": {"min_query_users": insights.min_query_users}})
        update_insights(context, insights.days)
    if has_report:
        write_report(context)
    return _describe_runs(runs, stored_versions, affected_versions)


def _describe_runs(runs: list[Run], stored_versions: set[int], affected: set[int]) -> list[str]:
    lines = [f"{r.run_id} was trained on them" for r in runs if r.examples_version in affected]
    return lines + [
        f"{run.run_id} may have been trained on them: its examples were already gone"
        for run in runs
        if run.examples_version not in stored_versions
    ]


def _unquote_field(line: str) -> str:
    text = line.strip(" \t")
    is_quoted = text.startswith('"') and text.endswith('"')
    return text[1:-1].replace('""', '"') if is_quoted else text
