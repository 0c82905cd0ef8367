"""One night's work, as the nightly DAG does it, in one process and one Spark session."""

import logging

from safro_pipeline.context import StepContext
from safro_pipeline.metrics_export import record_step
from safro_pipeline.report.page import write_report
from safro_pipeline.steps.check import check_lake
from safro_pipeline.steps.insights import update_insights
from safro_pipeline.steps.rescaling import find_training_delay
from safro_pipeline.steps.rollout import advance_rollout
from safro_pipeline.steps.train import train_challenger
from safro_pipeline.steps.vacuum import expire_old_files

logger = logging.getLogger(__name__)


def process_new_labels(context: StepContext, seed: int) -> None:
    """Check the newest day, advance the rollout, train, expire old files, and report.

    A failed check stops only training, and is raised at the end: a harmful model can be the cause
    of the drift, and must still be withdrawn.
    """
    lake = context.lake
    try:
        try:
            with record_step(lake, "check"):
                check_lake(context, days=1)
        finally:
            with record_step(lake, "rollout"):
                logger.info(f"Rollout: {advance_rollout(context)}")
        if reason := find_training_delay(context):
            logger.info(f"A model is not trained: {reason}.")
        elif context.manifest.objectives:
            with record_step(lake, "train"):
                train_challenger(context, seed)
        else:
            logger.info("The log has no candidates with scores, so there is nothing to train.")
        with record_step(lake, "vacuum"):
            expire_old_files(context)
    except Exception:
        _write_results(context)
        raise
    _write_results(context)


def _write_results(context: StepContext) -> None:
    lake = context.lake
    try:
        with record_step(lake, "insights"):
            update_insights(context)
    finally:
        with record_step(lake, "report"):
            logger.info(f"Report: {write_report(context)}")
