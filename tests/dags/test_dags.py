import ast
import os
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from datetime import date, datetime

import pytest
from click.testing import CliRunner
from filelock import FileLock

from safro_cli.commands.airflow import DAGS_DIRECTORY
from safro_cli.main import main
from safro_pipeline.run_record import RunRegistry

STEPS = ["examples", "reward-model", "policy", "evaluate", "promote"]


def test_nightly_dag_runs_each_step_and_skips_promote_if_unchanged(airflow):
    lake_path = "/logs/a b; $(touch made) `id` '{{ 6 * 7 }}'"
    airflow.environment |= {"SAFRO_LOG": "-a b;$(touch made)/{day:%m/%d}", "SAFRO_LAKE": lake_path}
    airflow.set_timezone("Asia/Shanghai")
    airflow("dags", "test", "safro_nightly", "2026-03-09T19:00:00+00:00")  # 03:00 on the 10th there

    calls = [call for call in airflow.list_calls() if call[0] not in ("arrived", "status")]
    assert [call[0] for call in calls] == [
        "label",
        "check",
        "rollout",
        *["train"] * 5,
        "insights",
        "report",
        "vacuum",
    ]
    assert all(f"--lake={lake_path}" in call for call in calls)
    assert calls[0][-5:] == ["--", *(f"-a b;$(touch made)/03/0{day}" for day in (6, 7, 8, 9))]
    assert "--quiet" in airflow.list_calls("insights")[0]
    assert airflow.list_labelled_days() == ["2026-03-09"]
    assert [call[-2] for call in airflow.list_calls("train")] == [
        f"--step={step}" for step in STEPS
    ]
    assert len({call[-1] for call in airflow.list_calls("train")}) == 1  # one run id
    assert airflow.get_task_states()["promote"] == "skipped"
    assert airflow.list_model_events() == []


def test_failed_check_skips_training_and_runs_rollout(airflow):
    airflow.environment["RECORDER_FAILS"] = "check"
    assert airflow("dags", "test", "safro_nightly", "--conf", '{"day": "2026-02-01"}', check=False)

    assert airflow.list_labelled_days() == ["2026-02-01"]
    assert airflow.get_task_states()["outcome"] == "upstream_failed"
    assert [call[0] for call in airflow.list_calls()[2:]] == [
        *("label", "check", "alert", "rollout", "status", "insights", "report", "vacuum")
    ]
    assert "safro_nightly.check failed" in airflow.list_calls("alert")[0][1]


@pytest.mark.slow
@pytest.mark.ci
def test_model_asset_is_emitted_on_promotion_and_rollback(airflow):
    for promoted in ("first", "first", ""):
        airflow.environment["RECORDER_PROMOTED"] = promoted
        airflow.environment["RECORDER_ALERT"] = "" if promoted else "rolled back to production"
        airflow("dags", "test", "safro_quality")
    assert airflow.list_model_events() == ["first", None]
    assert airflow.list_calls("alert") == [["alert", "rolled back to production"]]


@pytest.mark.parametrize(
    ("zone", "moment", "day"),
    [
        ("UTC", "2026-03-10T03:00Z", "2026-03-09"),
        ("Asia/Shanghai", "2026-03-09T15:59Z", "2026-03-08"),
        ("Asia/Shanghai", "2026-03-09T16:00Z", "2026-03-09"),
        ("America/New_York", "2026-03-09T04:30Z", "2026-03-08"),  # after a day of 23 hours
        ("America/New_York", "2026-11-02T04:30Z", "2026-10-31"),  # in one of 25
    ],
)
def test_get_last_complete_day_uses_the_timezone(zone, moment, day, tmp_path, monkeypatch):
    (tmp_path / "safro.toml").write_text(f'timezone = "{zone}"')
    for name in ("SAFRO_LAKE", "SAFRO_LOG", "SAFRO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "safro.toml"))
    deployment = runpy.run_path(DAGS_DIRECTORY / "safro_deployment.py")[
        "DagEnvironment"
    ].from_environment()
    assert deployment.get_last_complete_day(datetime.fromisoformat(moment)) == date.fromisoformat(
        day
    )


def test_dags_import_only_airflow_and_each_other():
    files = list(DAGS_DIRECTORY.glob("*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    foreign = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    assert foreign - {file.stem for file in files} == {"airflow", "pendulum"}


def test_arrived_prints_paths_that_match_a_file(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "day.csv").touch()
    paths = [str(tmp_path / name) for name in ("empty", "*.csv", "*.tsv", "day.csv", "gone")]
    assert CliRunner().invoke(main, ["arrived", *paths]).stdout.split() == [paths[1], paths[3]]


def test_airflow_exits_2_for_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        result = CliRunner().invoke(main, ["airflow", "--home", str(tmp_path), "--port", port])
    assert (result.exit_code, "is in use" in result.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.ci
def test_nightly_dag_runs_the_real_commands(airflow, cli):
    cli("simulate", airflow.home / "log", "--users", 1500, "--days", 10, "--start", "2026-03-01")
    (airflow.home / "safro.toml").write_text('[labels]\nrelated = "lexical"')
    airflow.environment |= {
        "SAFRO_COMMAND": "safro",
        "SAFRO_CONFIG": str(airflow.home / "safro.toml"),
        "SAFRO_LATE_DAYS": "9",
    }
    airflow("dags", "test", "safro_nightly", "2026-03-11T03:00:00+00:00")

    (run,) = RunRegistry(str(airflow.home / "lake")).list_runs()
    assert run.manifest.through == date(2026, 3, 10)
    assert run.run_id in (airflow.home / "lake" / "report.html").read_text()


# Root reads any directory unless it gives up these capabilities.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)


def test_arrived_exits_2_for_an_unreadable_directory_that_could_match(tmp_path):
    for name in ("dt=1/a.csv", "dt=1/_temporary/b.csv", "dt=2/hour=1/c.csv", "lost+found/d.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for name in ("dt=1/_temporary", "dt=2/hour=1", "lost+found"):
        (tmp_path / name).chmod(0)
    expected_codes = {"dt=1": 0, "dt=*/*.csv": 0, "dt=3": 0, "dt=2": 2, "dt=2/hour=1": 2}
    expected_codes |= {"dt=2/hour=1/c.csv": 2, "dt=2/*/*.csv": 2, "**/*.csv": 2}
    script = (
        "import sys; from click.testing import CliRunner; from safro_cli.main import main; "
        "print(*(CliRunner().invoke(main, ['arrived', path]).exit_code for path in sys.argv[1:]))"
    )
    paths = [tmp_path / pattern for pattern in expected_codes]
    output = subprocess.check_output([*UNPRIVILEGED, sys.executable, "-c", script, *paths])
    assert dict(zip(expected_codes, map(int, output.split()), strict=True)) == expected_codes


@pytest.mark.slow
@pytest.mark.ci
def test_unreadable_feedback_fails_label_with_the_cause(airflow):
    (airflow.home / "log").mkdir()
    (airflow.home / "log/2026-02-01.parquet").touch()
    (airflow.home / "feedback").mkdir(mode=0)
    airflow.environment |= {
        "SAFRO_COMMAND": shlex.join([*UNPRIVILEGED, sys.executable, "-m", "safro_cli"]),
        "SAFRO_FEEDBACK": str(airflow.home / "feedback/{day}"),
    }
    assert airflow("dags", "test", "safro_labels", "--conf", '{"day": "2026-02-01"}', check=False)

    assert airflow.get_task_states()["label"] == "failed"
    ((_, message),) = airflow.list_calls("alert")
    assert f"Cannot read {airflow.home}/feedback" in message
    assert "Permission denied" in message


@pytest.mark.slow
def test_timeout_kills_the_child_of_a_wrapper(airflow):
    lock_file = airflow.home / "lock"
    dags = airflow.home / "dags"
    shutil.copytree(DAGS_DIRECTORY, dags)
    source = (dags / "safro_dags.py").read_text()
    for old, new in {"hours=3": "seconds=3", '"retries": 2': '"retries": 0'}.items():
        source = source.replace(old, new)
    (dags / "safro_dags.py").write_text(source)
    wrapper = f"trap '' TERM; flock {lock_file} sleep 60; exit"
    airflow.environment |= {
        "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
        "SAFRO_COMMAND": shlex.join(["sh", "-c", wrapper]),
    }
    assert airflow("dags", "test", "safro_labels", check=False)

    assert lock_file.exists()
    with FileLock(lock_file, timeout=5):
        assert "Timeout" in airflow.list_calls("alert")[0][1]
