"""Scanning a lake's input tables for the searches and days of forgotten users."""

from collections.abc import Callable
from datetime import date
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from etl.engine.exchange import reduce_values
from etl.jobs.forget.denylist import Denylist, list_identifying_columns
from etl.schemas import EVENTS, Table
from etl.tables.data_files import select_schema
from etl.tables.scan import scan_files
from etl.tables.snapshot import LakeSnapshot

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_SEARCH_COLUMNS = ["user_id", "search_id", "day"]


def find_user_events(spark: SparkSession, snapshot: LakeSnapshot, denylist: Denylist) -> pa.Table:
    """Return `user_id`, `search_id` and `day` of each stored event of a forgotten user."""
    return _select_events(spark, snapshot, lambda rows: denylist.match_users(rows["user_id"]))


def add_searches(
    spark: SparkSession, snapshot: LakeSnapshot, denylist: Denylist, user_events: pa.Table
) -> Denylist:
    """Return `denylist` with the search ids of `user_events`, so that their feedback matches.

    An id that another user also has matches only feedback that is close to the search in time.
    """
    if not len(search_ids := pc.unique(user_events["search_id"]).drop_null()):
        return denylist
    events = _select_events(spark, snapshot, lambda rows: pc.is_in(rows["search_id"], search_ids))
    shared_ids = pc.unique(events["search_id"].filter(~denylist.match_users(events["user_id"])))
    is_shared = pc.is_in(user_events["search_id"], shared_ids)
    entries = [
        denylist.digest_searches(user_events.filter(is_shared)),
        denylist.digest_searches(user_events.filter(pc.invert(is_shared)), any_day=True),
    ]
    return denylist.with_entries(pa.concat_tables(entries))


def find_matching_days(
    spark: SparkSession, snapshot: LakeSnapshot, denylist: Denylist, table: Table
) -> set[date | None]:
    """Return the days on which `table` has a row that matches `denylist`."""
    if not (files := snapshot.list_files(table)):
        return set()
    columns = list({*list_identifying_columns(table), "day"})
    batches = scan_files(spark, table, files, columns)
    days = batches.map(lambda rows: rows["day"].filter(denylist.match_rows(table, rows)).unique())
    return reduce_values(days, lambda parts: {day for part in parts for day in part.to_pylist()})


def _select_events(
    spark: SparkSession, snapshot: LakeSnapshot, create_mask: Callable[[pa.Table], object]
) -> pa.Table:
    batches = scan_files(spark, EVENTS, snapshot.list_files(EVENTS), _SEARCH_COLUMNS)
    results = batches.map(lambda rows: rows.filter(create_mask(rows))).collect()
    return pa.concat_tables([select_schema(EVENTS, _SEARCH_COLUMNS).empty_table(), *results])
