"""Sketching the users of each day of `events`, from which the default `through` is inferred."""

from collections.abc import Sequence
from datetime import date
from typing import TYPE_CHECKING

from etl.engine.tasks import plan_tasks, run_tasks
from etl.labels.through import UserSketch, merge_daily_sketches, sketch_users
from etl.schemas import EVENTS
from etl.tables.data_files import iter_data_file
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_USER_ID_BYTES = 24


def sketch_daily_users(spark: SparkSession, files: Sequence[DataFile]) -> dict[date, UserSketch]:
    """Return the sketch of each day's users in the `events` files `files`."""
    tasks = plan_tasks(spark, files, [_USER_ID_BYTES * file.rows for file in files])
    results = run_tasks(spark, _sketch_files, tasks)
    return merge_daily_sketches(pair for sketches in results for pair in sketches.items())


def _sketch_files(files: Sequence[DataFile]) -> dict[date, UserSketch]:
    return merge_daily_sketches(
        (file.partition["day"], sketch_users(rows["user_id"]))
        for file in files
        for rows in iter_data_file(EVENTS, file, ["user_id"])
    )
