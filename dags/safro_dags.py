"""The Airflow DAGs: three joined by assets, and `safro_nightly`, which has all of their tasks."""

from datetime import datetime, time, timedelta
from functools import partial
from typing import Any

import pendulum
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, BaseOperator, CronTriggerTimetable, Param, chain
from safro_deployment import DagEnvironment
from safro_operators import (
    LabelOperator,
    LakeCommandOperator,
    LogSensor,
    PromoteOperator,
    RolloutOperator,
    TrainStepOperator,
    send_alert,
)

DEPLOYMENT = DagEnvironment.from_environment()
LABELS, CHECKED_LABELS = Asset("safro_labels"), Asset("safro_checked_labels")


def create_dag(dag_id: str, description: str, **options: Any) -> DAG:
    """Return a DAG with SaFRO's retries, timeout and alert."""
    return DAG(
        dag_id,
        description=description,
        tags={"safro"},
        max_active_runs=1,
        default_args={
            "retries": 2,
            "retry_delay": timedelta(minutes=5),
            "execution_timeout": timedelta(hours=3),
            "on_failure_callback": partial(send_alert, DEPLOYMENT),
            # A backfill ignores max_active_runs, and its runs would queue on the lake's lock.
            "max_active_tis_per_dag": 1,
        },
        **options,
    )


def get_nightly_options() -> dict[str, Any]:
    """Return the schedule. With a first day every night since is run, otherwise only the newest."""
    first_day, zone = DEPLOYMENT.first_day, pendulum.timezone(DEPLOYMENT.timezone)
    day = Param(None, type=["null", "string"], format="date", description="Default: yesterday")
    return {
        "schedule": CronTriggerTimetable(DEPLOYMENT.schedule, timezone=zone, run_immediately=True),
        "start_date": first_day and datetime.combine(first_day + timedelta(days=1), time(), zone),
        "catchup": first_day is not None,
        "params": {"day": day},
    }


def add_label_tasks(*outlets: Asset) -> BaseOperator:
    """Add `wait_for_log` and `label`, and return `label`."""
    sensor = LogSensor(
        deployment=DEPLOYMENT,
        task_id="wait_for_log",
        mode="reschedule",
        poke_interval=60,
        timeout=timedelta(hours=12),
    )
    label = LabelOperator(deployment=DEPLOYMENT, task_id="label", outlets=list(outlets))
    chain(sensor, label)
    return label


def add_quality_tasks(label: BaseOperator | None = None) -> list[BaseOperator]:
    """Add and return `check` and `rollout`.

    `rollout` runs after a failed check too: a harmful model may be what fails the drift check.
    """
    # `label` validated what it wrote, so only the newest day is validated again.
    check = LakeCommandOperator(deployment=DEPLOYMENT, task_id="check", options=["--days=1"])
    trigger_rule = "all_done_min_one_success" if label else "all_done"
    rollout = RolloutOperator(deployment=DEPLOYMENT, task_id="rollout", trigger_rule=trigger_rule)
    chain(check, rollout)
    if label:
        chain(label, [check, rollout])
    return [check, rollout]


def add_training_tasks(upstream: list[BaseOperator]) -> BaseOperator:
    """Add the steps of `safro train`, to run unless one of `upstream` fails. Return `promote`."""
    first = TrainStepOperator(deployment=DEPLOYMENT, task_id="examples", trigger_rule="none_failed")
    steps = [
        TrainStepOperator(deployment=DEPLOYMENT, task_id=name)
        for name in ("reward_model", "policy", "evaluate")
    ]
    promote = PromoteOperator(deployment=DEPLOYMENT, task_id="promote")
    first.set_upstream(upstream)
    chain(first, *steps, promote)
    return promote


def add_insights_task(*upstream: BaseOperator) -> list[BaseOperator]:
    """Add `insights`, which also runs after a failure, and return it with `upstream`."""
    insights = LakeCommandOperator(
        deployment=DEPLOYMENT,
        task_id="insights",
        options=["--quiet"],  # queries are personal data, and stay out of the task's log
        trigger_rule="all_done",
    )
    chain(list(upstream), insights)
    return [*upstream, insights]


def add_report_tasks(*upstream: BaseOperator) -> BaseOperator:
    """Add and return `report`, which runs after a failure too. `outcome` then fails the DAG run."""
    report = LakeCommandOperator(deployment=DEPLOYMENT, task_id="report", trigger_rule="all_done")
    chain(list(upstream), report)
    chain([*upstream, report], EmptyOperator(task_id="outcome", trigger_rule="none_failed"))
    return report


def add_vacuum_task(upstream: BaseOperator) -> None:
    """Add `vacuum`, which bounds the lake's disk use."""
    # A few small files cost readers far less than a compaction every night would.
    options = ["--min-files=10"]
    chain(upstream, LakeCommandOperator(deployment=DEPLOYMENT, task_id="vacuum", options=options))


with create_dag("safro_labels", "Label a day's log once it has arrived", **get_nightly_options()):
    add_vacuum_task(add_label_tasks(LABELS))

with create_dag("safro_quality", "Check new labels, and advance the rollout", schedule=[LABELS]):
    # Training starts after `rollout`, which may end a canary and so make room for the next.
    checked = EmptyOperator(task_id="checked", trigger_rule="none_failed", outlets=[CHECKED_LABELS])
    quality_tasks = add_quality_tasks()
    chain(quality_tasks, checked)
    add_report_tasks(*add_insights_task(*quality_tasks))

with create_dag("safro_refresh", "Train and submit a challenger", schedule=[CHECKED_LABELS]):
    add_report_tasks(add_training_tasks([]))

with create_dag(
    "safro_nightly",
    "Label, check, roll out, train and report: use this or the other three",
    is_paused_upon_creation=True,
    **get_nightly_options(),
):
    quality_tasks = add_quality_tasks(add_label_tasks())
    promote = add_training_tasks(quality_tasks)
    add_vacuum_task(add_report_tasks(*add_insights_task(*quality_tasks, promote)))
