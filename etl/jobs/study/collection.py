"""The Spark jobs that collect the study's sums from a lake."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from etl.engine.exchange import reduce_by_key, reduce_values
from etl.feedback.rules import FeedbackRules
from etl.jobs.study.kernel import LABEL_COLUMNS, StudyKernel, StudySums
from etl.jobs.user_sums.sources import (
    attribute_requests,
    count_user_partitions,
    scan_by_user,
    shuffle_by_user,
)
from etl.labels.baselines import compute_population_baseline
from etl.schemas import ACTIVITY, LABELS
from etl.tables.snapshot import LakeSnapshot

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def collect_study_sums(
    spark: SparkSession, snapshot: LakeSnapshot, kernel: StudyKernel, rules: FeedbackRules
) -> StudySums | None:
    """Return the sums over all users, or None if the cohort has no search."""
    cohort, label_files = kernel.cohort, snapshot.list_files(LABELS)
    partition_count, populations = count_user_partitions(spark, label_files), {}
    labels = scan_by_user(spark, LABELS, label_files, LABEL_COLUMNS)
    if kernel.other_quantiles:
        users = shuffle_by_user([labels], partition_count)
        populations = reduce_by_key(
            users.flat_map(lambda tables: kernel.count_baselines(tables).items()),
            lambda _, parts: compute_population_baseline(list(parts), kernel.definitions[0]),
        )
    activity = scan_by_user(spark, ACTIVITY, snapshot.list_files(ACTIVITY), ("user_id", "day"))
    clicks = attribute_requests(spark, snapshot, cohort.first_day, cohort.last_day, rules)
    users = shuffle_by_user([labels, activity, clicks], partition_count)
    return reduce_values(users.map(partial(kernel.sum_partition, populations)), _add_sums)


def _add_sums(parts: Iterable[StudySums | None]) -> StudySums | None:
    total = None
    for part in filter(None, parts):
        total = StudySums._make(map(sum, zip(total, part, strict=True))) if total else part
    return total
