"""Scanning a lake's input tables for the searches and days of forgotten users."""

from collections.abc import Callable, Iterable, Sequence
from datetime import date
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from etl.engine.tasks import plan_tasks, run_tasks
from etl.jobs.forget.denylist import Denylist, list_identifying_columns
from etl.schemas import EVENTS, Table
from etl.tables.commits import LakeSnapshot
from etl.tables.data_files import iter_data_file, read_data_files, select_schema
from safro.lake.delta_files import DataFile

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
    scan = partial(_scan_for_matches, denylist, table)
    return set().union(*run_tasks(spark, scan, _plan_scan(spark, snapshot.list_files(table))))


def _scan_for_matches(
    denylist: Denylist, table: Table, files: Iterable[DataFile]
) -> set[date | None]:
    columns = list_identifying_columns(table)
    return {
        file.partition["day"]
        for file in files
        if any(denylist.match_rows(table, r).any() for r in iter_data_file(table, file, columns))
    }


def _select_events(
    spark: SparkSession, snapshot: LakeSnapshot, create_mask: Callable[[pa.Table], object]
) -> pa.Table:
    def select_rows(files: Iterable[DataFile]) -> pa.Table:
        tables = (read_data_files(EVENTS, [file], _SEARCH_COLUMNS) for file in files)
        return pa.concat_tables(rows.filter(create_mask(rows)) for rows in tables)

    results = run_tasks(spark, select_rows, _plan_scan(spark, snapshot.list_files(EVENTS)))
    return pa.concat_tables([select_schema(EVENTS, _SEARCH_COLUMNS).empty_table(), *results])


def _plan_scan(spark: SparkSession, files: Sequence[DataFile]) -> list[list[DataFile]]:
    return plan_tasks(spark, files, [file.size for file in files])
