"""A private Airflow on loopback, for trying the DAGs."""

import importlib.util
import logging
import os
import signal
import socket
import sys
import sysconfig
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from safro.errors import InputError
from safro_pipeline.progress import log_step

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_DEMO_USERS, _DEMO_DAYS = 4000, 21
_STOP_TIMEOUT_S = 10


def run_standalone(home: Path, port: int, dags: Path) -> None:
    """Run Airflow with the DAGs in `dags`, keeping its state in `home`, until interrupted."""
    if importlib.util.find_spec("airflow") is None:
        raise InputError("Airflow is not installed. Install SaFRO with its `airflow` extra.")
    _require_free_port(port)
    environment = create_airflow_environment(home, port, dags)
    if not os.getenv("SAFRO_LOG"):
        environment = _drop_variables("SAFRO_", environment) | _prepare_demo(home)
    elif not os.getenv("SAFRO_LAKE"):
        raise InputError("SAFRO_LOG names a log, so SAFRO_LAKE must name its lake.")
    os.environ.clear()
    os.environ.update(environment)
    logger.info(
        f"Airflow will be at http://{LOOPBACK}:{port}. Sign in as admin, with the password in "
        f"{home / 'simple_auth_manager_passwords.json.generated'}."
    )
    _run_components()


def create_airflow_environment(home: Path, port: int, dags: Path) -> dict[str, str]:
    """Return the environment, without inherited AIRFLOW* variables, which may name a database."""
    return _drop_variables("AIRFLOW", dict(os.environ)) | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.getenv("PATH", os.defpath)]),
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__API__HOST": LOOPBACK,
        "AIRFLOW__API__PORT": str(port),
        "AIRFLOW__API__BASE_URL": f"http://{LOOPBACK}:{port}",
        "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__CORE__PARALLELISM": "2",  # each slot is a process, started up front
        # The first task is due at once, and may start before the API server has.
        "AIRFLOW__WORKERS__EXECUTION_API_RETRIES": "20",
        "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "120",
    }


def _drop_variables(prefix: str, environment: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not name.startswith(prefix)}


def _require_free_port(port: int) -> None:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        raise InputError(f"Port {port} is in use. Name another with --port.") from None


def _prepare_demo(home: Path) -> dict[str, str]:
    """Simulate a log through yesterday, extending an earlier one. Return the SAFRO_* variables."""
    from safro_cli.simulator.log import write_log
    from safro_cli.simulator.serving import create_fixed_policy
    from safro_cli.simulator.sessions import simulate_sessions
    from safro_cli.simulator.world import World

    log, today = home / "log", datetime.now(UTC).date()
    log_days = (datetime.fromisoformat(file.stem).date() for file in log.glob("????-??-??.parquet"))
    first = min(log_days, default=today - timedelta(days=_DEMO_DAYS))
    days = (today - first).days
    with log_step(f"Simulating {_DEMO_USERS:,} users for {days} days"):
        write_log(
            simulate_sessions(World(), create_fixed_policy(explore=0.2), _DEMO_USERS, days, seed=0),
            str(log),
            first,
        )
    return {
        "SAFRO_LOG": str(log / "{day}.parquet"),
        "SAFRO_LAKE": str(home / "lake"),
        "SAFRO_LATE_DAYS": str(days),  # so that the first run reads the whole log
    }


def _run_components() -> None:
    """Run `airflow standalone` without its two log servers, which bind every interface."""
    import psutil
    from airflow.__main__ import main
    from airflow.cli.commands import standalone_command

    class LoopbackComponent(standalone_command.SubCommand):
        def __init__(self, parent: Any, name: str, command: list[str], env: dict[str, str]) -> None:
            flags = ["--skip-serve-logs"] if name in ("scheduler", "triggerer") else []
            super().__init__(parent, name, command + flags, env)

        def stop(self) -> None:
            """Kill running tasks too, which would keep retrying the stopped API server."""
            if self.process is None:
                return
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(self.process.pid)
                processes = [process, *process.children(recursive=True)]
                super().stop()
                for remaining in psutil.wait_procs(processes, timeout=_STOP_TIMEOUT_S)[1]:
                    with suppress(psutil.NoSuchProcess):
                        remaining.kill()

    standalone_command.SubCommand = LoopbackComponent  # type: ignore[misc]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # only Ctrl-C stops its children
    # Through Airflow's own entry point, which first writes the keys that the components share.
    sys.argv = ["airflow", "standalone"]
    main()
