"""Latency and throughput of `safro serve` on loopback, for 200 candidates.

`python -m benchmarks.serve [BUNDLE]`. The default bundle is an untrained network of the usual size.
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
from contextlib import contextmanager

import numpy as np
import psutil

from safro_cli.simulator.world import World

CANDIDATE_COUNT, DISTINCT_REQUEST_COUNT, REQUEST_COUNT, CONNECTION_COUNT = 200, 200, 3000, 4


def encode_requests(explore: float) -> list[bytes]:
    """Return whole HTTP requests, so that the client costs almost nothing while timing."""
    sample, messages = (
        World(candidates=CANDIDATE_COUNT).sample_requests(DISTINCT_REQUEST_COUNT, 0),
        [],
    )
    for index, query in enumerate(sample.queries):
        request = {"query": query, "scores": sample.scores[index].round(6).tolist()}
        request |= {"context": sample.contexts[index], "user_id": f"u{index}", "explore": explore}
        body = json.dumps(request).encode()
        header = f"POST /v1/rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        messages.append(header.encode() + body)
    return messages


def measure_latencies(port: int, messages: list[bytes], count: int) -> list[float]:
    """Return the seconds that each of `count` requests took on one connection."""
    latencies = []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for index in range(count):
            start, response = time.perf_counter(), b""
            connection.sendall(messages[index % len(messages)])
            while not response.endswith(b"}"):
                response += (chunk := connection.recv(65536))
                assert chunk, "the server closed the connection"
            latencies.append(time.perf_counter() - start)
            assert response.startswith(b"HTTP/1.1 200"), response
    return latencies


@contextmanager
def start_server(*arguments: str) -> Iterator[tuple[psutil.Popen, int]]:
    command = [sys.executable, "-m", "safro_cli", "serve", "--port", "0", *arguments]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, int(re.search(r":(\d+)$", process.stderr.readline())[1])
        finally:
            process.terminate()


def get_cpu_seconds(process: psutil.Popen) -> float:
    return sum(sum(worker.cpu_times()[:2]) for worker in process.children(recursive=True))


def report_latency(name: str, explore: float, *arguments: str) -> None:
    messages = encode_requests(explore)
    with start_server(*arguments) as (process, port):
        measure_latencies(port, messages, DISTINCT_REQUEST_COUNT)
        cpu_before = get_cpu_seconds(process)
        p50, p99 = np.quantile(measure_latencies(port, messages, REQUEST_COUNT), [0.5, 0.99]) * 1e3
        cpu_ms = (get_cpu_seconds(process) - cpu_before) / REQUEST_COUNT * 1e3
    print(f"{name}: p50 {p50:.2f} ms, p99 {p99:.2f} ms, server CPU {cpu_ms:.2f} ms per request")


def report_throughput(bundle: str, worker_count: int) -> None:
    messages, count = encode_requests(0), REQUEST_COUNT // 2
    with (
        start_server("--bundle", bundle, "--workers", str(worker_count)) as (_, port),
        ThreadPoolExecutor(CONNECTION_COUNT) as pool,
    ):
        measure_latencies(port, messages, count)  # until every worker has started
        start = time.perf_counter()
        list(pool.map(lambda _: measure_latencies(port, messages, count), range(CONNECTION_COUNT)))
        rate = CONNECTION_COUNT * count / (time.perf_counter() - start)
    print(f"--workers {worker_count}, {CONNECTION_COUNT} connections: {rate:.0f} requests/s")


def write_default_bundle(directory: str) -> str:
    from benchmarks.rank import create_untrained_policy
    from training.models.export import export_bundle

    export_bundle(*create_untrained_policy(), "benchmark").write(directory)
    return directory


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        bundle = sys.argv[1] if len(sys.argv) > 1 else write_default_bundle(f"{directory}/bundle")
        report_latency("no exploration", 0, "--bundle", bundle)
        report_latency("explore=0.1", 0.1, "--bundle", bundle)
        log = ("--decision-log", f"{directory}/log")
        report_latency("explore=0.1 with a decision log", 0.1, "--bundle", bundle, *log)
        for worker_count in (1, 2):
            report_throughput(bundle, worker_count)


if __name__ == "__main__":
    main()
