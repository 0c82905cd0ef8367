"""Refusing a `user_id` mapping whose fallback makes one person two users, as at a login."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from etl.arrays import hash_strings
from etl.schemas import USER_DAYS
from etl.tables.scan import scan_files
from safro.errors import LogFormatError
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_MAX_SPLIT_SHARE = 0.01


def require_whole_users(
    spark: SparkSession, fallback_hashes: Collection[int], user_day_files: Sequence[DataFile]
) -> None:
    """Raise LogFormatError if many fallback ids are also users in `user_day_files`.

    `fallback_hashes` is the sample of `InputStatistics`. Such a person would seem to leave for
    good on the day on which their rows gain the preferred id.
    """
    if not (fallback_hashes and user_day_files):
        return
    sample = np.array(list(fallback_hashes))
    users = scan_files(spark, USER_DAYS, user_day_files, ["user_id"])
    found = users.map(lambda rows: np.intersect1d(hash_strings(rows["user_id"]), sample)).collect()
    split_count = len(np.unique(np.concatenate(found)))
    if split_count > _MAX_SPLIT_SHARE * len(sample):
        raise LogFormatError(
            f"The fallback in input.columns.user_id splits users: {split_count:,} of "
            f"{len(sample):,} ids that a row has beside its preferred id are the user_id of other "
            "rows, so a login would count as churn. Map user_id to the one column that does not "
            "change at login, such as the cookie or user_pseudo_id. Nothing was changed."
        )
