import base64
import json
import shutil
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.logs import read_table
from tests.support.s3_server import LOOPBACK, find_free_port, start_server


def parse_metrics(text):
    """Return each value by its metric's name, followed by the label values other than `lake`."""
    samples = [
        ((s.name, *(v for k, v in s.labels.items() if k not in ("lake", "job", "instance"))), s)
        for family in text_string_to_metric_families(text)
        for s in family.samples
        if s.name.startswith("safro_")
    ]
    assert len(dict(samples)) == len(samples)  # a collector refuses a duplicate series
    return {key: sample.value for key, sample in samples}


def read_textfiles(directory):
    return "".join(path.read_text() for path in directory.glob("*.prom"))


@pytest.fixture
def lake(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/format_2.tar.xz", tmp_path)
    return tmp_path / "lake"


def test_textfiles_hold_each_step_and_the_published_state(
    cli_without_spark, lake, tmp_path, monkeypatch
):
    monkeypatch.setenv("SAFRO_METRICS", str(tmp_path))
    assert cli_without_spark("vacuum", "--lake", lake, "--set", "no.such=1").code == 2
    assert cli_without_spark("train", "--lake", lake, "--step=policy").code == 2
    assert cli_without_spark("report", "--lake", lake).code == 0
    status = json.loads(cli_without_spark("status", "--lake", lake, "--json").stdout)

    text = read_textfiles(tmp_path)
    metrics, searches = parse_metrics(text), read_table(lake, "labels")
    steps = {key[1]: value for key, value in metrics.items() if key[0] == "safro_step_success"}
    assert steps == {"vacuum": 0, "policy": 0, "report": 1}
    assert metrics["safro_step_duration_seconds", "report"] > 0
    newest = [row for row in searches if str(row["day"]) == status["through"]]
    assert metrics["safro_day_searches",] == len(newest) > 0
    assert metrics["safro_validation_success", "label"] == 1
    verdicts = [key[1] for key, value in metrics.items() if key[0] == "safro_verdict" and value]
    assert verdicts == [status["verdict"]]
    shares = {key[1]: value for key, value in metrics.items() if key[0] == "safro_served_share"}
    assert shares == status["serving"]
    assert not any(f'"{row[name]}"' in text for row in newest for name in ("user_id", "query"))


@pytest.mark.slow
@pytest.mark.ci
def test_run_records_each_of_its_steps(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFRO_METRICS", str(tmp_path))
    log = tmp_path / "log.csv"
    log.write_text("user_id,ts,query\n" + "".join(f"u,2026-03-0{d}T10:00Z,q\n" for d in (1, 2, 3)))
    options = ("--lake", tmp_path / "lake", "--set", "labels.related=lexical")
    assert cli("label", log, *options, "--dry-run").code == 0
    assert read_textfiles(tmp_path) == ""
    assert cli("run", log, *options).code == 0

    metrics = parse_metrics(read_textfiles(tmp_path))
    steps = {key[1]: value for key, value in metrics.items() if key[0] == "safro_step_success"}
    assert steps == dict.fromkeys(
        ("run", "label", "check", "rollout", "vacuum", "insights", "report"), 1
    )
    assert metrics["safro_read_rows", "log"] == 3


def test_invalid_destination_exits_2(cli_without_spark, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFRO_METRICS", str(tmp_path / "missing"))
    result = cli_without_spark("rollout", "--lake", tmp_path)
    assert (result.code, "SAFRO_METRICS" in result.stderr) == (2, True)


def test_refused_push_warns_and_the_step_succeeds(cli_without_spark, lake, monkeypatch):
    authorizations = []

    class RefusingHandler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            authorizations.append(self.headers["Authorization"])
            self.send_error(503)

    with HTTPServer((LOOPBACK, 0), RefusingHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("SAFRO_METRICS", f"http://team:s%40cret@{LOOPBACK}:{server.server_port}")
        result = cli_without_spark("report", "--lake", lake)
    assert (result.code, "503" in result.stderr, "cret" in result.stderr) == (0, True, False)
    assert authorizations == [f"Basic {base64.b64encode(b'team:s@cret').decode()}"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prometheus-pushgateway"), reason="needs it on PATH")
def test_pushgateway_holds_the_series_of_the_textfiles(
    cli_without_spark, lake, tmp_path, monkeypatch
):
    port = find_free_port()
    url, address = f"http://{LOOPBACK}:{port}", f"--web.listen-address={LOOPBACK}:{port}"
    with ExitStack() as stack:
        start_server(stack, port, "prometheus-pushgateway", address, "--persistence.file=")
        for destination in (url, tmp_path):
            monkeypatch.setenv("SAFRO_METRICS", str(destination))
            assert cli_without_spark("train", "--lake", lake, "--step=policy").code == 2
            assert cli_without_spark("report", "--lake", lake).code == 0
        pushed = parse_metrics(stack.enter_context(urlopen(f"{url}/metrics")).read().decode())
    assert pushed.keys() == parse_metrics(read_textfiles(tmp_path)).keys()
    assert [pushed["safro_step_success", step] for step in ("policy", "report")] == [0, 1]
