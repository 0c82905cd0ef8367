"""Scanning a lake's input tables for the searches and days of forgotten users."""

from collections.abc import Sequence
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from etl.engine.exchange import reduce_values
from etl.jobs.forget.denylist import Denylist, list_identifying_columns
from etl.schemas import EVENTS, Table
from etl.tables.scan import read_table, scan_files
from etl.tables.snapshot import LakeSnapshot


def extend_denylist(
    spark: SparkSession, snapshot: LakeSnapshot, denylist: Denylist, user_ids: Sequence[str]
) -> tuple[Denylist, pa.Table]:
    """Return `denylist` with the users and their search ids, and the keys of their events.

    The ids let their feedback match. One that another user also has matches only feedback that is
    close to the search in time. The keys are the distinct `user_id`, `search_id` and `day`.
    """
    events = read_table(spark, snapshot, EVENTS).select("user_id", "search_id", "day")
    users = F.broadcast(spark.createDataFrame(pa.table({"user_id": user_ids})))
    user_events = events.join(users, "user_id", "semi").distinct()
    others = events.join(users, "user_id", "anti").join(user_events, "search_id", "semi")
    rows, shared = user_events.toArrow(), others.select("search_id").distinct().toArrow()
    is_shared = pc.is_in(rows["search_id"], shared["search_id"])
    denylist = denylist.with_users(user_ids)
    entries = [
        denylist.digest_searches(rows.filter(is_shared)),
        denylist.digest_searches(rows.filter(pc.invert(is_shared)), any_day=True),
    ]
    return denylist.with_entries(pa.concat_tables(entries)), rows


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
