"""`safro insights`: find where search fails, and store the result for the report."""

import logging
from datetime import timedelta
from typing import BinaryIO

import pyarrow as pa
from pyspark.sql import functions as F

from etl.jobs.insights.failure_sums import FailureAggregator
from etl.schemas import FORGOTTEN, LABELS
from etl.tables.scan import read_table
from etl.tables.snapshot import LakeSnapshot
from safro.errors import TransientError
from safro.lake import layout, storage
from safro_pipeline.analysis.insights import DEFAULT_DAYS
from safro_pipeline.analysis.insights.failures import (
    find_regressions,
    rank_failing_queries,
    select_comparable,
)
from safro_pipeline.analysis.insights.result import RECENT_DAYS, Insights, SynonymCandidate
from safro_pipeline.analysis.insights.synonyms import select_candidates
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.steps.export import write_csv

logger = logging.getLogger(__name__)


def update_insights(context: StepContext, days: int = DEFAULT_DAYS) -> Insights:
    """Analyse the newest `days` days of labels, and store the result. It takes no lock."""
    lake, manifest, settings = context.lake, context.manifest, context.settings
    through, min_users = manifest.through, settings.evaluation.min_query_users
    assert through is not None
    aggregator = FailureAggregator(
        through - timedelta(days=RECENT_DAYS - 1), min_users, settings.labels.quick_switch_satisfies
    )
    spark, snapshot = context.open_spark(), LakeSnapshot(lake.location, manifest.tables)
    with log_step("Finding the queries that fail"):
        labels = read_table(spark, snapshot, LABELS)
        sums = aggregator.sum_failures(labels.where(F.col("day") > through - timedelta(days=days)))
    comparable = select_comparable(sums.queries, sums.segments, min_users)
    insights = Insights(
        through=through,
        days=days,
        min_query_users=min_users,
        frequent_query_count=sums.queries.num_rows,
        compared_count=comparable.num_rows,
        queries=rank_failing_queries(sums.queries, sums.rewrites),
        regressions=find_regressions(comparable),
        synonyms=list(select_candidates(sums.queries, sums.rewrites)),
    )
    location = lake.get_path(layout.INSIGHTS_FILE)
    storage.write_json(location, insights.model_dump(mode="json"))
    # `forget` publishes and then deletes the file, so one of the two commands deletes this result.
    if lake.read_manifest().tables.get(FORGOTTEN.name) != manifest.tables.get(FORGOTTEN.name):
        storage.delete_path(location)
        raise TransientError("The lake's forgotten users changed during this command. Run again.")
    logger.info(
        f"Significantly failing queries: {sum(query.significant for query in insights.queries)}. "
        f"Regressions: {len(insights.regressions)}."
    )
    return insights


def export_synonyms(insights: Insights, output: BinaryIO) -> None:
    """Write the spelling and synonym candidates to `output` as CSV."""
    rows = pa.Table.from_pylist([candidate.model_dump() for candidate in insights.synonyms])
    write_csv(SynonymCandidate.model_fields, rows.to_batches(), output)
