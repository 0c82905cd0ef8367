"""A team's own table of features by user and day, and its values as of the end of a day.

A user's values as of a day are those of their newest row in the history window that ends on it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Self

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Window, types
from pyspark.sql import functions as sql

from etl.arrays import encode_values, split_by_code
from etl.engine.connectors import to_spark_path
from etl.engine.tasks import Batches, Stage
from etl.jobs.examples.history import WINDOW_DAYS, get_history_window
from etl.jobs.forget.denylist import Denylist
from etl.settings import UserFeatureSettings
from etl.tables.data_files import merge_batches
from etl.tables.staged_results import write_staged_results
from safro.digest import digest_values
from safro.errors import InputError
from safro.history import HISTORY_FEATURES
from safro.identity import normalize_user_ids
from safro.lake import layout, storage

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame, SparkSession

MAX_FEATURES = 64
_FEATURE_NAME = re.compile(r"[a-z][a-z0-9_]*")
_RESERVED_NAMES = ("user_id", "day", *HISTORY_FEATURES)
# A day as partition directories spell it, or as the midnight to which dataframes convert it.
_DAY_PATTERN = r"^(\d{4})-?(\d\d)-?(\d\d)( 00:00:00)?$"
_IS_DUPLICATE = "_is_duplicate"
_ID_TYPES = (types.StringType, types.NumericType, types.BinaryType)


@dataclass(frozen=True)
class UserFeatureTable:
    """`frame` has the raw `user_id`, a `day` that is null if invalid, and a float for each name."""

    location: str
    frame: DataFrame
    names: tuple[str, ...]
    anonymous_ids: Collection[str]

    @classmethod
    def read(
        cls, spark: SparkSession, settings: UserFeatureSettings, anonymous_ids: Collection[str]
    ) -> Self:
        """Return the table that `settings` names. Raises InputError if its columns are invalid."""
        location = settings.table
        is_delta = storage.path_exists(storage.join_path(location, layout.DELTA_LOG))
        try:
            reader = spark.read.format("delta" if is_delta else "parquet")
            rows = reader.option("mergeSchema", not is_delta).load(to_spark_path(location))
            column_types = {field.name.lower(): field.dataType for field in rows.schema}
        except (PySparkException, Py4JJavaError) as error:
            cause = re.findall(r"\[[A-Z_.]+\].*|$", str(error))[0]  # without the stack trace
            raise InputError(
                f"Cannot read user_features.table, {location}, as Delta or Parquet. {cause}"
            ) from None
        keys = user_id, day = settings.user_id.lower(), settings.day.lower()
        names = sorted({name.lower() for name in settings.columns} or column_types.keys() - keys)
        if missing := [name for name in (*keys, *names) if name not in column_types]:
            raise InputError(
                f"{location} has no column {', '.join(missing)}; it has {', '.join(column_types)}. "
                "Set user_features.user_id, day and columns to match."
            )
        if not isinstance(column_types[user_id], _ID_TYPES):
            raise InputError(f"The column {user_id} of {location} must be text or a number.")
        _check_features(location, {name: column_types[name] for name in names})
        days = sql.col(f"`{day}`")
        frame = rows.select(
            sql.col(f"`{user_id}`").alias("user_id"),
            (days if column_types[day] == types.DateType() else _parse_day(days)).alias("day"),
            *(_convert_feature(sql.col(name)).alias(name) for name in names),
        )
        return cls(location, frame, tuple(names), anonymous_ids)

    def digest_days(self, first_day: date, last_day: date) -> dict[date, str]:
        """Return a digest of the rows of each day in the range that has any."""
        day = sql.col("day")
        rows = self.frame.where(day.between(first_day, last_day) | day.isNull())
        hashes = sql.xxhash64("user_id", *self.names).cast("decimal(38)")
        totals = rows.groupBy(day).agg(sql.sum(hashes).cast("string")).collect()
        digests = {d: digest_values(total, self.anonymous_ids) for d, total in totals}
        if None in digests:
            raise InputError(
                f"{self.location} has rows whose day is missing, or is not a date such as "
                "2026-03-01. Cast a column of times to dates in the lake's time zone."
            )
        if not digests:
            raise InputError(f"{self.location} has no row from {first_day} to {last_day}.")
        return digests

    def stage_days(
        self, lake: str, days: Collection[date], denylist: Denylist
    ) -> dict[date, list[str]]:
        """Stage the values as of each of `days`, and return the files for `read_staged_results`.

        They have `user_id`, `day` and `names`, and no anonymous or forgotten user. Raises
        InputError if a user has several rows on a day.
        """
        location, names, anonymous_ids = self.location, self.names, self.anonymous_ids

        def normalize_users(batches: Batches) -> Iterator[pa.RecordBatch]:
            for rows in batches:
                user_ids = normalize_user_ids(rows["user_id"], anonymous_ids)
                rows = rows.set_column(0, "user_id", user_ids).filter(user_ids.is_valid())
                yield rows.filter(~denylist.match_users(rows["user_id"]))

        def write_days(batches: Batches) -> Iterator[tuple[date, str]]:
            for rows in merge_batches(map(pa.table, batches)):
                if duplicate_days := rows["day"].filter(rows[_IS_DUPLICATE]):
                    raise InputError(
                        f"{location} has several rows for one user on {duplicate_days[0]}, and "
                        "must have at most one. Ids such as 101 and 101.0 are one user."
                    )
                groups = split_by_code(rows.drop_columns(_IS_DUPLICATE), encode_values(rows["day"]))
                rows_by_day = {part["day"][0].as_py(): part for _, part in groups}
                path = write_staged_results(lake, rows_by_day)
                yield from ((staged_day, path) for staged_day in rows_by_day)

        day = sql.col("day")
        rows = self.frame.where(day.between(get_history_window(min(days))[0], max(days)))
        columns = ["user_id string", "day date", *(f"`{name}` float" for name in names)]
        rows = rows.mapInArrow(normalize_users, ", ".join(columns))
        # A row holds from its own day until the user's next row, or until it leaves the window.
        next_day = sql.lead(day).over(Window.partitionBy("user_id").orderBy(day))
        last_day = sql.least(sql.date_sub(next_day, 1), sql.date_add(day, WINDOW_DAYS - 1))
        rows = rows.withColumns({_IS_DUPLICATE: next_day == day, "_last_day": last_day})
        rows = rows.withColumn(
            "day", sql.explode(sql.sequence(day, sql.greatest(day, "_last_day")))
        )
        rows = rows.where(day.isin(sorted(days)) | sql.col(_IS_DUPLICATE)).drop("_last_day")
        files = defaultdict(list)
        for staged_day, path in Stage.from_frame(rows).flat_map(write_days).collect():
            files[staged_day].append(path)
        return files


def _check_features(location: str, column_types: dict[str, types.DataType]) -> None:
    advice = "Choose the features with user_features.columns."
    if not 1 <= len(column_types) <= MAX_FEATURES:
        raise InputError(
            f"{location} has {len(column_types)} feature columns, and must have 1 to "
            f"{MAX_FEATURES}. {advice}"
        )
    for name, column_type in column_types.items():
        if name in _RESERVED_NAMES or not _FEATURE_NAME.fullmatch(name):
            raise InputError(
                f"The feature name {name!r} in {location} must be a letter and then letters, "
                f"digits or underscores, and none of {', '.join(_RESERVED_NAMES)}. {advice}"
            )
        if not isinstance(column_type, types.NumericType | types.BooleanType):
            raise InputError(
                f"The feature {name} of {location} has type {column_type.simpleString()}, and must "
                f"be a number or a boolean; give each category a boolean column. {advice}"
            )


def _parse_day(column: Column) -> Column:
    text = column.cast("string")
    iso_text = sql.when(
        text.rlike(_DAY_PATTERN), sql.regexp_replace(text, _DAY_PATTERN, "$1-$2-$3")
    )
    return iso_text.try_cast("date")


def _convert_feature(column: Column) -> Column:
    """Return `column` as floats, with NaN for a missing or infinite value."""
    values = column.cast("float")
    return sql.when(sql.abs(values) < float("inf"), values).otherwise(float("nan")).cast("float")
