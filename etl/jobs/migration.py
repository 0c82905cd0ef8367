"""Upgrading the tables of a lake of an earlier format to what this version would store."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import pyarrow as pa

from etl.arrays import to_integers
from etl.ingest.rejects import build_rejects
from etl.ingest.timestamps import MIN_TIME_US
from etl.jobs.forget.denylist import Denylist
from etl.jobs.format_1_rows import normalize_stored_rows
from etl.jobs.label.ingestion import StagedInputs
from etl.jobs.label.update import ROW_TABLES, UpdateContext, compute_update
from etl.schemas import ACTIVITY, EVENTS, FEEDBACK, REJECTS, Table
from etl.tables.snapshot import LakeUpdate
from etl.tables.staging import Rewrite, TableRows, rewrite_files

# By table, the reject reason of a row whose id became null.
_REQUIRED_IDS = {
    EVENTS.name: {"user_id": "no_user"},
    ACTIVITY.name: {"user_id": "no_user"},
    FEEDBACK.name: {"search_id": "no_search", "item_id": "no_item"},
}


def stage_migration(
    context: UpdateContext, stored_format: int, anonymous_ids: Collection[str]
) -> LakeUpdate:
    """Stage the labels of all days, and for format 1 normalised rows and a keyed denylist."""
    snapshot, writer, published = context.snapshot, context.file_writer, context.manifest
    assert published.through is not None
    no_inputs = StagedInputs.merge_parts([])
    if stored_format > 1:
        return compute_update(context, Rewrite(), no_inputs, published.through, restate=True)
    denylist = Denylist.read(snapshot.lake, published).apply_key()  # format 1 had no key
    files = {table.name: snapshot.list_files(table) for table in ROW_TABLES}
    edit = partial(upgrade_rows, anonymous_ids, denylist)
    rewrite = rewrite_files(context.spark, writer, files, edit)
    update = compute_update(context, rewrite, no_inputs, published.through, restate=True)
    if not denylist:
        return update
    return replace(update, changes=[*update.changes, denylist.stage_change(snapshot, writer)])


def upgrade_rows(
    anonymous_ids: Collection[str], denylist: Denylist, table: Table, rows: pa.Table
) -> TableRows:
    """Yield `rows` with normalised ids and new row hashes, and as rejects those now invalid.

    Rows of a forgotten user that were stored under another spelling of the id are dropped.
    """
    rows = normalize_stored_rows(table, rows, anonymous_ids)
    rows = rows.filter(~denylist.match_rows(table, rows))
    if table == REJECTS:
        yield table, rows
        return
    for column, reason in _REQUIRED_IDS[table.name].items():
        yield REJECTS, build_rejects(table, rows.filter(rows[column].is_null()), reason)
        rows = rows.filter(rows[column].is_valid())
    is_too_old = rows["ts"].is_valid().to_numpy() & (to_integers(rows["ts"]) < MIN_TIME_US)
    undated = rows.filter(is_too_old)
    for name in ("ts", "day", "clock_us"):
        nulls = pa.nulls(undated.num_rows, undated[name].type)
        undated = undated.set_column(undated.schema.get_field_index(name), name, nulls)
    yield REJECTS, build_rejects(table, undated, "unreadable_time")
    yield table, rows.filter(~is_too_old)
