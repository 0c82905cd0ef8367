"""Sketching the users of each day of `events`, from which the default `through` is inferred."""

from collections.abc import Sequence
from datetime import date
from typing import TYPE_CHECKING

from etl.engine.exchange import reduce_by_key
from etl.labels.through import UserSketch, merge_sketches, sketch_days
from etl.schemas import EVENTS
from etl.tables.scan import scan_files
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def sketch_daily_users(spark: SparkSession, files: Sequence[DataFile]) -> dict[date, UserSketch]:
    """Return the sketch of each day's users in the `events` files `files`."""
    batches = scan_files(spark, EVENTS, files, ["day", "user_id"])
    return reduce_by_key(batches.flat_map(sketch_days), lambda _, parts: merge_sketches(*parts))
