"""`safro airflow` itself, with the real scheduler."""

import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import psutil
import pytest

pytestmark = pytest.mark.slow

# A zone whose date is not UTC's just now.
ZONE = "Pacific/Kiritimati" if datetime.now(ZoneInfo("UTC")).hour >= 11 else "Etc/GMT+12"
YESTERDAY = datetime.now(ZoneInfo(ZONE)).date() - timedelta(days=1)


def wait_for_dag_run(airflow, dag_id, run_type, run_count=1):
    query = (
        f"SELECT state FROM dag_run WHERE dag_id = '{dag_id}' AND run_type = '{run_type}' "
        "AND state IN ('success', 'failed')"
    )
    deadline = time.monotonic() + 900
    while len(states := airflow.run_query(query)) < run_count:
        assert time.monotonic() < deadline, f"no {run_type} run of {dag_id} ended"
        time.sleep(2)
    return states[0][0]


@pytest.fixture
def start_airflow(airflow):
    processes = []

    def start_standalone():
        airflow.set_timezone(ZONE)
        airflow.environment["SAFRO_SCHEDULE"] = "0 0 * * *"
        command = ["safro", "airflow", f"--home={airflow.home}", f"--port={airflow.port}"]
        with (airflow.home / "standalone.log").open("w") as log:
            processes.append(psutil.Popen(command, env=airflow.environment, stdout=log, stderr=log))
        return processes[0]

    yield start_standalone
    processes[0].terminate()
    processes[0].wait(120)


def test_each_run_type_labels_the_expected_day(airflow, start_airflow):
    standalone = start_airflow()
    assert wait_for_dag_run(airflow, "safro_labels", "scheduled") == "success"
    assert wait_for_dag_run(airflow, "safro_refresh", "asset_triggered") == "success"
    listening = {
        connection.laddr.ip
        for process in standalone.children(recursive=True)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == {"127.0.0.1"}

    airflow("dags", "trigger", "safro_labels")  # it has no logical date
    assert wait_for_dag_run(airflow, "safro_labels", "manual") == "success"
    wait_for_dag_run(
        airflow, "safro_refresh", "asset_triggered", run_count=2
    )  # SQLite has one writer at a time
    night = datetime(2026, 3, 10, tzinfo=ZoneInfo(ZONE)).isoformat()
    airflow(
        "backfill", "create", "--dag-id=safro_labels", f"--from-date={night}", f"--to-date={night}"
    )
    assert wait_for_dag_run(airflow, "safro_labels", "backfill") == "success"
    assert airflow.list_labelled_days() == [str(YESTERDAY), str(YESTERDAY), "2026-03-09"]


def test_failed_check_does_not_trigger_safro_refresh(airflow, start_airflow):
    airflow.environment["RECORDER_FAILS"] = "check"
    start_airflow()
    assert wait_for_dag_run(airflow, "safro_quality", "asset_triggered") == "failed"
    assert len(airflow.run_query("SELECT * FROM asset_event")) == 1  # the labels' alone
    commands = [call[0] for call in airflow.list_calls()[2:] if call[0] != "vacuum"]
    assert commands == ["label", "check", "alert", "rollout", "status", "insights", "report"]
