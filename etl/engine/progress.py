"""How many tasks of the running Spark jobs are done. Importing this does not import Spark."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyspark import SparkContext, StatusTracker

_tracker: StatusTracker | None = None


def watch_tasks(context: SparkContext) -> None:
    """Make `get_task_progress` report on `context`."""
    global _tracker
    _tracker = context.statusTracker()


def get_task_progress() -> tuple[int, int] | None:
    """Return the completed and total tasks of the active jobs, or None if there is no job."""
    if _tracker is None:
        return None
    from py4j.protocol import Py4JError

    try:
        jobs = filter(None, map(_tracker.getJobInfo, _tracker.getActiveJobsIds()))
        stage_ids = {stage_id for job in jobs for stage_id in job.stageIds}
        stages = list(filter(None, map(_tracker.getStageInfo, stage_ids)))
    except Py4JError, OSError:
        return None  # the JVM has ended, which the main thread reports
    task_count = sum(stage.numTasks for stage in stages)
    return (sum(stage.numCompletedTasks for stage in stages), task_count) if task_count else None
