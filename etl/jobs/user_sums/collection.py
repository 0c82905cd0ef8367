"""The Spark jobs that collect each arm's sums from a lake."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from etl.engine.exchange import reduce_values
from etl.feedback.rules import FeedbackRules
from etl.jobs.user_sums.kernel import (
    LABEL_COLUMNS,
    NO_ARM,
    ComparisonPlan,
    PartitionSums,
    compute_frozen_baselines,
    index_users,
    sum_partition,
)
from etl.jobs.user_sums.sources import (
    UserSource,
    attribute_requests,
    count_user_partitions,
    scan_by_user,
    shuffle_by_user,
)
from etl.labels.baselines import (
    BaselineHistogram,
    build_baseline_histogram,
    compute_population_baseline,
)
from etl.schemas import LABELS
from etl.tables.snapshot import LakeSnapshot
from safro.lake.manifest import Manifest
from safro.statistics.intervals import BUCKETS
from safro.statistics.metrics import LABEL_METRICS, get_feedback_metrics
from safro.statistics.sums import ArmSums

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def collect_arm_sums(
    spark: SparkSession,
    lake: str,
    manifest: Manifest,
    plan: ComparisonPlan,
    rules: FeedbackRules,
    assignments: Sequence[UserSource] = (),
) -> list[ArmSums]:
    """Return the sums of each arm of `plan`. The driver's memory does not grow with the users.

    `assignments` yield the tables that `plan.assign_users` reads.
    """
    snapshot = LakeSnapshot(lake, manifest.tables)
    history_days = max(plan.pre_period_days, plan.labels.baseline_days)
    first_day, last_day = plan.start - timedelta(days=history_days), plan.days[-1]
    label_files = snapshot.list_files(LABELS, first_day, last_day)
    earlier_files = snapshot.list_files(LABELS, first_day, plan.start - timedelta(days=1))
    partition_count, population_baseline_s = count_user_partitions(spark, label_files), np.nan
    if earlier_files:
        earlier = scan_by_user(spark, LABELS, earlier_files, ("user_id", "ts", "day"))
        users = shuffle_by_user([earlier, *assignments], partition_count)
        population_baseline_s = reduce_values(
            users.map(partial(_count_baselines, plan)),
            lambda histograms: compute_population_baseline(list(histograms), plan.labels),
        )
    requests = attribute_requests(
        spark,
        snapshot,
        plan.start - timedelta(days=plan.pre_period_days),
        last_day,
        rules,
        first_model_day=plan.start if plan.models else date.max,
    )
    labels = scan_by_user(spark, LABELS, label_files, LABEL_COLUMNS)
    users = shuffle_by_user([labels, requests, *assignments], partition_count)
    has_labels = np.array([manifest.days[day].labelled > 0 for day in plan.days])
    return reduce_values(
        users.map(partial(sum_partition, plan, population_baseline_s)),
        partial(_merge_partitions, plan=plan, has_labels=has_labels, rules=rules),
    )


def _count_baselines(plan: ComparisonPlan, tables: Mapping[str, pa.Table]) -> BaselineHistogram:
    """Return the histogram of the assigned users' own baselines."""
    rows = index_users(tables)
    is_assigned = plan.assign_users(rows).arms[0] != NO_ARM
    return build_baseline_histogram(compute_frozen_baselines(plan, rows)[is_assigned])


def _merge_partitions(
    partitions: Iterable[PartitionSums],
    plan: ComparisonPlan,
    has_labels: np.ndarray,
    rules: FeedbackRules,
) -> list[ArmSums]:
    """Return the sums by arm. `has_labels` [days] is True where retention is known."""
    create_zeros = partial(np.zeros, (plan.arm_count, len(plan.days), BUCKETS))
    current: dict[str, np.ndarray] = defaultdict(create_zeros)
    prior: dict[str, np.ndarray] = defaultdict(create_zeros)
    for partition in partitions:
        for totals, columns in ((current, partition.current), (prior, partition.prior)):
            for name, sums in columns.items():
                totals[name][:, :, partition.buckets] += sums
    current["assigned_known"] = current["assigned"] * has_labels[:, None]
    prior["assigned_known"] = prior["assigned"]
    names = {"users", "requests", "compliant"}
    names |= {name for metric in LABEL_METRICS for name in (metric.numerator, metric.denominator)}
    # An objective of the pre-period is kept, since its feedback may only be late.
    nonzero = (name for name in current if current[name].any() or prior[name].any())
    for objective in {name.partition(":")[2] for name in nonzero} - {""}:
        metrics = get_feedback_metrics(objective)
        for totals in (current, prior):
            totals[metrics.per_search.denominator] = totals["searches"]
            totals[metrics.per_user.denominator] = totals["assigned"]
        last_day = rules.get_last_mature_day(objective)
        is_mature = np.array([day <= last_day for day in plan.days])[:, None]
        for metric in metrics if metrics.match_rate.denominator in current else metrics.amounts:
            for name in (metric.numerator, metric.denominator):
                current[name] = current[name] * is_mature
                names.add(name)
    return [
        ArmSums({name: current[name][arm] for name in names}, {n: prior[n][arm] for n in names})
        for arm in range(plan.arm_count)
    ]
