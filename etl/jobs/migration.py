"""Upgrading the input rows of a format 1 lake to what the parser would store today."""

from collections.abc import Collection

import pyarrow as pa

from etl.arrays import to_integers
from etl.ingest.rejects import build_rejects
from etl.ingest.stored_rows import normalize_stored_rows
from etl.ingest.timestamps import MIN_TIME_US
from etl.jobs.forget.denylist import Denylist
from etl.schemas import ACTIVITY, EVENTS, FEEDBACK, REJECTS, Table
from etl.tables.staging import TableRows

# By table, the reject reason of a row whose id became null.
_REQUIRED_IDS = {
    EVENTS.name: {"user_id": "no_user"},
    ACTIVITY.name: {"user_id": "no_user"},
    FEEDBACK.name: {"search_id": "no_search", "item_id": "no_item"},
}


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
