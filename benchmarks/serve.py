"""Latency and throughput of `safro serve` on loopback against the release's, for 200 candidates.

`python -m benchmarks.serve [BUNDLE]`. The servers take turns on one bundle, by default one that the
release trained, with exploration and the decision log on.
"""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.rank import extract_bundle
from benchmarks.timing import RELEASE, create_release_environment
from safro.http.server import CONNECTION_MAX_AGE_S
from safro_cli.simulator.world import World

CANDIDATE_COUNT, REQUEST_COUNT, TURN_COUNT, CONNECTION_COUNT = 200, 250, 20, 4


class Server(NamedTuple):
    process: psutil.Popen
    port: int


def encode_requests() -> list[bytes]:
    """Return whole HTTP requests, so that the client costs almost nothing while timing."""
    sample, messages = World(candidates=CANDIDATE_COUNT).sample_requests(REQUEST_COUNT, 0), []
    for index, query in enumerate(sample.queries):
        request = {"query": query, "scores": sample.scores[index].round(6).tolist()}
        request |= {"context": sample.contexts[index], "user_id": f"u{index}", "explore": 0.1}
        request["item_ids"] = [f"item-{index}-{number}" for number in range(CANDIDATE_COUNT)]
        body = json.dumps(request).encode()
        header = f"POST /v1/rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        messages.append(header.encode() + body)
    return messages


class Client:
    """One keep-alive connection, opened by the first request and after each close."""

    def __init__(self, server: Server) -> None:
        self._address = ("127.0.0.1", server.port)
        self._socket: socket.socket | None = None

    def measure_latencies(self, messages: list[bytes], pause_s: float = 0) -> list[float]:
        """Return the seconds that each request took."""
        latencies = []
        for message in messages:
            self._socket = self._socket or socket.create_connection(self._address)
            start, response = time.perf_counter(), b""
            self._socket.sendall(message)
            while not response.endswith(b"}"):
                response += (chunk := self._socket.recv(65536))
                assert chunk, "the server closed the connection"
            latencies.append(time.perf_counter() - start)
            assert response.startswith(b"HTTP/1.1 200"), response
            if b"connection: close" in response:
                self._socket = None
            if pause_s:
                time.sleep(pause_s)
        return latencies


@contextmanager
def start_server(
    bundle: str, worker_count: int, environment: dict[str, str] | None
) -> Iterator[Server]:
    """Yield a server with a decision log, and check on exit that the log is not empty."""
    with tempfile.TemporaryDirectory() as log:
        command = [sys.executable, "-m", "safro_cli", "serve", "--port", "0", "--bundle", bundle]
        command += ["--workers", str(worker_count), "--decision-log", log]
        with psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
            try:
                yield Server(process, int(re.search(r":(\d+)$", process.stderr.readline())[1]))
            finally:
                process.terminate()
        assert any(path.stat().st_size for path in Path(log).rglob("*.jsonl"))


def get_cpu_seconds(server: Server) -> float:
    return sum(sum(child.cpu_times()[:2]) for child in server.process.children(recursive=True))


def report_latency(servers: dict[str, Server], messages: list[bytes], pause_s: float) -> None:
    latencies: dict[str, list[float]] = {name: [] for name in servers}
    clients = {name: Client(server) for name, server in servers.items()}
    cpu_before = {name: get_cpu_seconds(server) for name, server in servers.items()}
    for _ in range(TURN_COUNT):
        for name, client in clients.items():
            latencies[name] += client.measure_latencies(messages, pause_s)
    print(f"One connection, {pause_s * 1e3:.0f} ms between requests")
    for name, server in servers.items():
        p50, p99 = np.quantile(latencies[name], [0.5, 0.99]) * 1e3
        ratio = p99 / np.quantile(latencies[RELEASE], 0.99) / 1e3
        cpu_ms = (get_cpu_seconds(server) - cpu_before[name]) / len(latencies[name]) * 1e3
        print(f"  {name}: p50 {p50:.2f} ms, p99 {p99:.2f} ms ({ratio:.2f}), CPU {cpu_ms:.2f} ms")


def report_throughput(servers: dict[str, Server], messages: list[bytes]) -> None:
    clients = {
        name: [Client(server) for _ in range(CONNECTION_COUNT)] for name, server in servers.items()
    }
    with ThreadPoolExecutor(CONNECTION_COUNT) as pool:

        def measure_turn(name: str) -> float:
            start = time.perf_counter()
            list(pool.map(lambda client: client.measure_latencies(messages), clients[name]))
            return time.perf_counter() - start

        warm_up_end = time.monotonic() + CONNECTION_MAX_AGE_S
        while time.monotonic() < warm_up_end:
            list(map(measure_turn, servers))
        turns = [list(map(measure_turn, servers)) for _ in range(TURN_COUNT // CONNECTION_COUNT)]
    print(f"{CONNECTION_COUNT} connections")
    for name, total in zip(servers, np.sum(turns, axis=0), strict=True):
        print(f"  {name}: {TURN_COUNT * len(messages) / total:.0f} requests/s")


def main() -> None:
    messages, release = encode_requests(), create_release_environment()
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        bundle = sys.argv[1] if len(sys.argv) > 1 else extract_bundle(2, directory)
        servers = {
            f"{name}{suffix}": stack.enter_context(start_server(bundle, count, environment))
            for suffix, count in {"": 1, ", 2 workers": 2}.items()
            for name, environment in {RELEASE: release, "this checkout": None}.items()
        }
        for server in [*servers.values()] * 4:  # until every worker has started
            Client(server).measure_latencies(messages)
        for pause_s in (0, 0.002):
            report_latency(dict(list(servers.items())[:2]), messages, pause_s)
        report_throughput(servers, messages)


if __name__ == "__main__":
    main()
