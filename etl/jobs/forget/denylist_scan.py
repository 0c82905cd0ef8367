"""Scanning a lake's input tables for the searches and days of forgotten users."""

from collections.abc import Sequence
from datetime import date

import pyarrow as pa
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
    """Return `denylist` with the users and their requests, and the keys of their events.

    The keys are the distinct `user_id`, `search_id`, `day` and `ts`.
    """
    events = read_table(spark, snapshot, EVENTS).select("user_id", "search_id", "day", "ts")
    users = F.broadcast(spark.createDataFrame(pa.table({"user_id": user_ids})))
    rows = events.join(users, "user_id", "semi").distinct().toArrow()
    denylist = denylist.with_users(user_ids)
    return denylist.with_entries(denylist.digest_searches(rows)), rows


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
