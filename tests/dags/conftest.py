"""A real Airflow on SQLite, whose `safro` may be a script that records its arguments."""

import json
import shlex
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from safro_cli.commands.airflow import DAGS_DIRECTORY
from safro_cli.standalone import LOOPBACK, create_airflow_environment

RECORDER = shlex.join([sys.executable, str(Path(__file__).with_name("recorder.py"))])


class AirflowInstallation:
    def __init__(self, home):
        self.home = home
        with socket.create_server((LOOPBACK, 0)) as server:
            self.port = server.getsockname()[1]
        inherited = create_airflow_environment(home, self.port, DAGS_DIRECTORY)
        self.environment = {n: v for n, v in inherited.items() if not n.startswith("SAFRO_")} | {
            "SAFRO_LAKE": str(home / "lake"),
            "SAFRO_LOG": str(home / "log/{day}.parquet"),
            "SAFRO_COMMAND": RECORDER,
            "SAFRO_ALERT": f"{RECORDER} alert",
            "RECORDER_FILE": str(home / "calls.jsonl"),
        }

    def __call__(self, *arguments, check=True):
        result = subprocess.run(
            ["airflow", *arguments],
            env=self.environment,
            cwd=self.home,
            capture_output=True,
            text=True,
        )
        assert not (check and result.returncode), result.stdout[-4000:] + result.stderr[-4000:]
        return result.returncode

    def set_timezone(self, zone):
        (self.home / "safro.toml").write_text(f'timezone = "{zone}"')
        self.environment["SAFRO_CONFIG"] = str(self.home / "safro.toml")

    def list_calls(self, command=None):
        lines = (self.home / "calls.jsonl").read_text().splitlines()
        return [call for call in map(json.loads, lines) if command in (None, call[0])]

    def list_labelled_days(self):
        options = (argument for call in self.list_calls("label") for argument in call)
        return [option[-10:] for option in options if option.startswith("--through=")]

    def run_query(self, sql):
        with closing(sqlite3.connect(self.home / "airflow.db", timeout=30)) as database:
            return database.execute(sql).fetchall()

    def get_task_states(self):
        return dict(self.run_query("SELECT task_id, state FROM task_instance"))

    def list_model_events(self):
        rows = self.run_query(
            "SELECT event.extra FROM asset_event event JOIN asset ON asset.id = event.asset_id "
            "WHERE asset.name = 'safro_promoted_model' ORDER BY event.id"
        )
        return [json.loads(extra)["promoted"] for (extra,) in rows]


@pytest.fixture(scope="session")
def migrated_home(tmp_path_factory):
    airflow = AirflowInstallation(tmp_path_factory.mktemp("airflow"))
    airflow("db", "migrate")
    return airflow.home


@pytest.fixture
def airflow(migrated_home, tmp_path):
    for file in migrated_home.glob("airflow.db*"):
        shutil.copy(file, tmp_path)
    return AirflowInstallation(tmp_path)
