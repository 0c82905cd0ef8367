"""`safro serve` as a process: its refusals, reloads, workers and decision log."""

import csv
import io
import json
import os
import resource
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPException

import psutil
import pytest

from safro import FusionSettings, Histories, Ranker
from safro.errors import InputError
from safro.http.connections import HEADER_TIMEOUT_S
from safro.http.server import resolve_address
from tests.support.bundles import set_served
from tests.support.server import read_log, start_server, wait_until

REQUEST = {"query": "sofa", "scores": [[0.1, 0.5, 0.9, 0.2], [0.7, 0.2, 0, 0.8]], "user_id": "u1"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "", "0", "localhost.example"])
def test_non_loopback_address_needs_token(host):
    with pytest.raises(InputError):
        resolve_address(host, has_token=False)


@pytest.mark.parametrize(
    ("host", "has_token"), [("localhost", False), ("::1", False), ("0.0.0.0", True)]
)
def test_allowed_address(host, has_token):
    assert resolve_address(host, has_token).is_loopback != has_token


def test_command_refuses_public_address_before_loading(cli_without_spark, tmp_path, monkeypatch):
    # There is no lake, so no socket is opened even if the guard fails.
    monkeypatch.setenv("SAFRO_TOKEN", " ")
    result = cli_without_spark("serve", "--lake", tmp_path / "absent", "--host", "0.0.0.0")
    assert result.code == 2
    assert "SAFRO_TOKEN" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--lake", "lake", "--bundle", "lake"],
        ["--lake", "lake", "--config", "lake/manifest.json"],
        ["--config", "absent"],
        ["--lake", "absent"],
        ["--bundle", "lake"],
        ["--bundle", "lake/models/first/bundle", "--histories"],
        ["--lake", "lake", "--model", "absent"],
        ["--lake", "lake", "--token-file", "/dev/null"],
        ["--lake", "lake", "--decision-log", "lake/manifest.json/log"],
    ],
)
def test_bad_usage_exits_2(cli_without_spark, lake, monkeypatch, arguments):
    monkeypatch.chdir(lake.parent)
    assert cli_without_spark("serve", "--port", 0, *arguments).code == 2


@pytest.mark.parametrize("command", [["serve", "--port", 0], ["bundle"]])
@pytest.mark.parametrize(
    ("keys", "expected_text"),
    [
        ("", "fusion.production_weights"),
        ("production_weights = [1, 2, 3]", "one number for each"),
        ("production_weights = [1, 2]\nsteeps = 3", "fusion.steeps"),
        ("production_weights = [1, 0]\naction_space = 'relative'", "at least two"),
    ],
)
def test_config_that_cannot_explore_exits_2(
    cli_without_spark, tmp_path, monkeypatch, command, keys, expected_text
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "safro.toml").write_text(f"[fusion]\nobjectives = ['a', 'b']\n{keys}")
    result = cli_without_spark(*command, "--config", "safro.toml")
    assert result.code == 2
    assert expected_text in result.stderr


def test_server_and_bundle_of_a_config_explore_as_from_weights(cli_without_spark, tmp_path):
    config = tmp_path / "safro.toml"
    config.write_text(
        "[fusion]\nobjectives = ['a', 'b', 'c', 'd']\nproduction_weights = [2, 1, -1, 0.5]"
    )
    settings = FusionSettings(objectives=tuple("abcd"), production_weights=(2, 1, -1, 0.5))
    assert cli_without_spark("bundle", tmp_path / "bundle", "--config", config).code == 0
    requests = [
        REQUEST | {"user_id": f"u{n}", "explore": 0.5, "day": "2026-03-01"} for n in range(20)
    ]
    with start_server("--config", config) as server:
        responses = [server.send_request("/v1/rank", request).parse_json() for request in requests]
    actual = [(response["weights"], response["propensity"]) for response in responses]
    assert len({tuple(weights) for weights, _ in actual}) > 2
    for ranker in (Ranker.from_weights(settings), Ranker.from_bundle(tmp_path / "bundle")):
        decisions = [ranker.rank(**request) for request in requests]
        assert actual == [(d.weights.tolist(), d.propensity) for d in decisions]


def test_no_request_is_lost_across_reloads(cli_without_spark, lake, tmp_path):
    bundle, log, stop = tmp_path / "bundle", tmp_path / "log", threading.Event()
    expected = {
        model: Ranker.load(lake, model).rank(**REQUEST).weights.tolist()
        for model in ("production", "first", "second")
    }

    def send_requests():
        with server.open_connection() as connection:
            results = []
            while not stop.wait(0.002):
                results.append(server.send_request("/v1/rank", REQUEST, connection=connection))
            return results

    def export_model(model):
        set_served(lake, model)
        assert cli_without_spark("bundle", bundle, "--lake", lake).code == 0

    def wait_for_model(model):
        wait_until(lambda: all(server.get_health()["model"] == model for _ in range(20)))

    export_model(None)
    options = ("--workers", 2, "--reload-interval", 0.1, "--decision-log", log)
    with start_server("--bundle", bundle, *options) as server, ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(send_requests) for _ in range(3)]
        try:
            export_model("first")
            wait_for_model("first")
            (bundle / "policy.onnx").write_bytes(b"truncated")
            wait_until(
                lambda: server.get_health().items() >= {("model", "first"), ("is_stale", True)}
            )
            export_model("second")
            wait_for_model("second")
            export_model(None)
            wait_for_model("production")
        finally:
            stop.set()
        results = [result for future in futures for result in future.result()]
        metrics = server.send_request("/metrics").body.decode()
    assert server.process.returncode == 0
    assert {result.status for result in results} == {200}
    decisions = [result.parse_json() for result in results]
    assert {"production", "first"} <= {decision["model"] for decision in decisions}
    assert all(decision["weights"] == expected[decision["model"]] for decision in decisions)
    assert f'safro_requests_total{{status="200"}} {len(results)}.0' in metrics
    logged_ids = sorted(record["search_id"] for record in read_log(log))
    assert logged_ids == sorted(decision["search_id"] for decision in decisions)


def test_histories_unwritable_log_and_killed_supervisor(format_1, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # a killed supervisor leaves its metrics files
    lake, log = format_1 / "lake", tmp_path / "log"
    ranker, histories = Ranker.load(lake), Histories.load(lake)
    requests = [
        case["request"] | {"history": None, "user_id": user_id}
        for case in json.loads((format_1 / "decisions.json").read_text())
        for user_id in list(histories)[:5]
    ]
    expected = [
        ranker.rank(**request | {"history": histories[request["user_id"]]}).weights.tolist()
        for request in requests
    ]
    assert expected != [ranker.rank(**request).weights.tolist() for request in requests]
    with start_server("--lake", lake, "--histories", "--decision-log", log) as server:
        shutil.rmtree(log)
        log.write_text("not a directory")
        actual = [server.send_request("/v1/rank", r).parse_json()["weights"] for r in requests]
        assert actual == expected
        failures = f'safro_log_records_total{{result="failed"}} {len(requests)}.0'
        wait_until(lambda: failures in server.send_request("/metrics").body.decode())
        workers = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        wait_until(lambda: not any(map(is_alive, workers)))


def test_decision_log_survives_deletion_and_sigterm_under_load(lake, tmp_path):
    log, answered_ids = tmp_path / "log", []

    def send_until_stopped():
        with server.open_connection() as connection, suppress(OSError, HTTPException):
            while True:
                result = server.send_request("/v1/rank", REQUEST, connection=connection)
                answered_ids.append(result.parse_json()["search_id"])

    with (
        ThreadPoolExecutor(4) as pool,
        start_server("--lake", lake, "--decision-log", log, process_group=0) as server,
    ):
        server.send_request("/v1/rank", REQUEST)
        wait_until(lambda: read_log(log))
        shutil.rmtree(log)
        futures = [pool.submit(send_until_stopped) for _ in range(4)]
        wait_until(lambda: len(answered_ids) > 100)
        os.killpg(server.process.pid, signal.SIGTERM)
    assert [future.exception() for future in futures] == [None] * 4
    assert server.process.returncode == 0
    assert sorted(record["search_id"] for record in read_log(log)) == sorted(answered_ids)


@pytest.mark.slow
def test_worker_restart_is_retried_while_the_source_is_unreadable(lake):
    with start_server("--lake", lake, "--workers", 2, "--reload-interval", 0.1) as server:
        workers = find_processes(server, "spawn_main")
        wait_until(lambda: all(map(has_started, workers)))
        moved = lake.rename(lake.with_name("moved"))
        workers[0].kill()
        failures = (line for line in server.process.stderr if "Cannot start" in line)
        assert next(failures) != next(failures)  # from two processes
        assert server.send_request("/v1/rank", REQUEST).status == 200
        moved.rename(lake)
        workers[1].kill()
        assert server.send_request("/v1/rank", REQUEST).status == 200
    assert server.process.returncode == 0


def test_idle_connections_past_the_descriptor_limit_do_not_block_requests(lake):
    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with start_server("--lake", lake, preexec_fn=limit_descriptors) as server, ExitStack() as stack:
        active = stack.enter_context(server.open_connection())
        for _ in range(10):
            for _ in range(30):
                stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            assert server.send_request("/health").status == 200
            assert server.send_request("/v1/rank", REQUEST, connection=active).status == 200


@pytest.mark.slow
@pytest.mark.ci
def test_late_headers_close_a_connection_and_keep_alive_does_not(lake):
    with start_server("--lake", lake) as server, ExitStack() as stack:
        idle, reused = (stack.enter_context(server.open_connection()) for _ in range(2))
        for connection in (idle, reused):
            server.send_request("/health", connection=connection)
        silent = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        reused.sock.sendall(b"GET /health HTTP/1.1\r\n")
        for connection in (silent, reused.sock):
            connection.settimeout(2 * HEADER_TIMEOUT_S)
            assert connection.recv(1) == b""
        assert server.send_request("/health", connection=idle).status == 200


def test_label_reads_decision_log(cli, lake, tmp_path):
    set_served(lake, canary="first", canary_share=0.5)
    with start_server("--lake", lake, "--decision-log", tmp_path / "log") as server:
        for index in range(20):
            request = {"user_id": f"u{index}", "ts": "2026-03-01T10:00:00Z", "explore": 0.5}
            server.send_request("/v1/rank", REQUEST | request | {"context": {"app.version": True}})
    new_lake = ("--lake", tmp_path / "new")
    assert cli("label", tmp_path / "log", *new_lake, "--through", "2026-03-01").code == 0
    events = list(csv.DictReader(io.StringIO(cli("export", "events", *new_lake).stdout)))
    assert len(events) == 20
    assert {event["model"] for event in events} == {"production", "first"}
    assert {event["explore"] for event in events} == {"0.5"}


def find_processes(server, argument):
    processes = filter(is_alive, psutil.Process(server.process.pid).children(recursive=True))
    return [process for process in processes if argument in " ".join(process.cmdline())]


def has_started(worker):
    """A worker opens its metrics file after it has loaded the model."""
    return any("safro-metrics-" in file.path for file in worker.open_files())


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
