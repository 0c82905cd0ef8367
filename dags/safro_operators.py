"""The operators. Each runs `safro` with an argument list, which no shell or template expands."""

import hashlib
import json
import logging
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from typing import Any

from airflow.sdk import Asset, BaseOperator, BaseSensorOperator, Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from safro_deployment import DagEnvironment

logger = logging.getLogger(__name__)

SERVED_MODEL = Asset("safro_promoted_model")
# The keys of `safro status --json` that together say what is served to whom.
_SERVED_KEYS = ("promoted", "canary", "allocation_id")
_NON_RETRYABLE_EXIT_CODES = {2: "bad settings or input", 3: "a quality gate failed"}
_TERMINATION_TIMEOUT_S = 3


def get_run_day(deployment: DagEnvironment, context: Context) -> date:
    """Return the day that the DAG run labels."""
    if day := context["params"].get("day"):
        return date.fromisoformat(day)
    run = context["dag_run"]  # a manual run may have no logical date
    return deployment.get_last_complete_day(run.logical_date or run.run_after)


def send_alert(deployment: DagEnvironment, context: Context) -> None:
    """Run SAFRO_ALERT. Airflow calls this once a failed task has no retries left."""
    task, cause = context["ti"], context.get("exception") or "see the scheduler's log"
    message = f"{task.dag_id}.{task.task_id} failed in {task.run_id}: {cause}"
    logger.error("%s", message)
    _run_alert_command(deployment, message)


def _run_alert_command(deployment: DagEnvironment, message: str) -> None:
    if deployment.alert_command:
        subprocess.run([*deployment.alert_command, message], check=True, timeout=60)


class SafroOperator(BaseOperator):
    """The base of the operators that run `safro`."""

    def __init__(self, *, deployment: DagEnvironment, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deployment = deployment
        self._process: subprocess.Popen[str] | None = None

    def run_command(self, *arguments: str) -> list[str]:
        """Return the lines of standard output. Standard error is streamed to the task's log."""
        command = [*self.deployment.command, *arguments]
        self.log.info("Running %s", command)
        cause, alerts = "", []
        with tempfile.TemporaryFile("w+") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                text=True,
                # A wrapper may hide the alert command from `safro`, so this task runs it.
                env=os.environ | {"SAFRO_ALERT": ""},
                start_new_session=True,  # so that `on_kill` reaches the children of a wrapper
            )
            try:
                for line in self._process.stderr or ():
                    self.log.info("%s", line.rstrip())
                    if line.startswith("Error: "):
                        cause = line.removeprefix("Error").rstrip()
                    elif line.startswith("Alert: "):
                        alerts.append(line.removeprefix("Alert: ").rstrip())
                exit_code = self._process.wait()
            except BaseException:  # execution_timeout is raised as an exception
                self.on_kill()
                raise
            finally:
                self._process = None
            output.seek(0)
            lines = output.read().splitlines()
        for line in lines:
            self.log.info("%s", line)
        for message in alerts:
            try:
                _run_alert_command(self.deployment, message)
            except (OSError, subprocess.SubprocessError):  # a retry would not repeat the change
                self.log.exception("SAFRO_ALERT failed")
        if reason := _NON_RETRYABLE_EXIT_CODES.get(exit_code):
            raise AirflowFailException(f"safro {arguments[0]} exited {exit_code}: {reason}{cause}")
        if exit_code:
            raise RuntimeError(f"safro {arguments[0]} exited {exit_code}{cause}")
        return lines

    def run_on_lake(self, command: str, *arguments: str) -> list[str]:
        """Return the output of `command`, run with --lake and --config."""
        return self.run_command(command, *self.deployment.lake_options, *arguments)

    def on_kill(self) -> None:
        """End the command's process group, which is safe for the lake at any point."""
        if process := self._process:
            # A wrapper such as `docker run` or `sudo` passes SIGTERM on, and cannot pass SIGKILL.
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(_TERMINATION_TIMEOUT_S)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class LakeCommandOperator(SafroOperator):
    """Runs the command that `task_id` names."""

    def __init__(self, *, options: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.options = options

    def execute(self, context: Context) -> None:
        self.run_on_lake(self.task_id, *self.options)


class LogSensor(SafroOperator, BaseSensorOperator):
    """Waits until SAFRO_READY holds a file for the run's day."""

    def poke(self, context: Context) -> bool:
        path = self.deployment.ready.format(day=get_run_day(self.deployment, context))
        return bool(self.run_command("arrived", "--", path))


class LabelOperator(SafroOperator):
    """Labels the run's day, with the late files of the days before it."""

    def execute(self, context: Context) -> None:
        deployment, day = self.deployment, get_run_day(self.deployment, context)
        self.run_on_lake(
            "label",
            f"--through={day}",
            # A lake in another zone refuses this, so the schedule and the lake agree on the day.
            f"--set=timezone={deployment.timezone}",
            *(f"--feedback={path}" for path in self._list_arrived(deployment.feedback, day)),
            *(f"--activity={path}" for path in self._list_arrived(deployment.activity, day)),
            "--",
            *self._list_arrived(deployment.log, day),
        )

    def _list_arrived(self, pattern: str | None, day: date) -> list[str]:
        if not pattern:
            return []
        return self.run_command("arrived", "--", *self.deployment.list_recent_paths(pattern, day))


class TrainStepOperator(SafroOperator):
    """Runs the step of `safro train` that `task_id` names. A DAG run is one training run."""

    def execute(self, context: Context) -> None:
        run = context["dag_run"]
        digest = hashlib.sha256(f"{run.dag_id}/{run.run_id}".encode()).hexdigest()
        self.run_on_lake(
            "train",
            f"--step={self.task_id.replace('_', '-')}",
            f"--run-id={run.run_after:%Y%m%d-%H%M%S}-{digest[:6]}",
        )


class ServingChangeOperator(SafroOperator):
    """The base of the tasks that may change what is served, and so emit SERVED_MODEL."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(inlets=[SERVED_MODEL], outlets=[SERVED_MODEL], **kwargs)

    def skip_if_unchanged(self, context: Context) -> None:
        """Skip the task, which emits nothing, if the asset's last event is still accurate.

        Comparing with that event also detects a manual rollback, and a change by a failed try.
        """
        status = json.loads(self.run_on_lake("status", "--json")[-1])
        served = {key: status[key] for key in _SERVED_KEYS}
        last_events = list(context["inlet_events"][SERVED_MODEL].ascending(False).limit(1))
        if served == (last_events[0].extra if last_events else dict.fromkeys(_SERVED_KEYS)):
            raise AirflowSkipException("What is served has not changed.")
        context["outlet_events"][SERVED_MODEL].extra = served


class RolloutOperator(ServingChangeOperator):
    """Ramps, promotes, aborts or rolls back on the newest labels."""

    def execute(self, context: Context) -> None:
        self.run_on_lake("rollout")
        self.skip_if_unchanged(context)


class PromoteOperator(ServingChangeOperator, TrainStepOperator):
    """Promotes the trained challenger, makes it the canary, or does neither."""

    def execute(self, context: Context) -> None:
        super().execute(context)
        self.skip_if_unchanged(context)
