"""How many tasks of the running Spark jobs are done. Importing this does not import Spark."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyspark import StatusTracker
    from pyspark.sql import SparkSession

type StageCounts = list[tuple[int, int]]  # completed and total tasks

_list_stages: Callable[[], StageCounts] = list


def watch_tasks(spark: SparkSession) -> None:
    """Make `get_task_progress` report on `spark`, whose driver is polled or, if remote, pushes."""
    from pyspark.sql.utils import is_remote

    global _list_stages
    if not is_remote():
        _list_stages = partial(_poll_stages, spark.sparkContext.statusTracker())
        return
    counts: StageCounts = []

    def record_stages(stages: Iterable[Any] | None, done: bool, **_: Any) -> None:
        counts[:] = [] if done else [(s.num_completed_tasks, s.num_tasks) for s in stages or ()]

    spark.registerProgressHandler(record_stages)  # type: ignore[arg-type]
    _list_stages = counts.copy


def get_task_progress() -> tuple[int, int] | None:
    """Return the completed and total tasks of the active jobs, or None if there is no job."""
    stages = _list_stages()
    task_count = sum(total for _, total in stages)
    return (sum(completed for completed, _ in stages), task_count) if task_count else None


def _poll_stages(tracker: StatusTracker) -> StageCounts:
    from py4j.protocol import Py4JError

    try:
        jobs = filter(None, map(tracker.getJobInfo, tracker.getActiveJobsIds()))
        stage_ids = {stage_id for job in jobs for stage_id in job.stageIds}
        stages = filter(None, map(tracker.getStageInfo, stage_ids))
        return [(stage.numCompletedTasks, stage.numTasks) for stage in stages]
    except Py4JError, OSError:
        return []  # the JVM has ended, which the main thread reports
