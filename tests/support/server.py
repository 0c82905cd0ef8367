"""Running `safro serve` on a free loopback port."""

import http.client
import json
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

TIMEOUT_S = 60


class HttpResult(NamedTuple):
    status: int
    body: bytes

    def parse_json(self):
        return json.loads(self.body)


class ServerProcess:
    def __init__(self, process, port):
        self.process, self.port = process, port

    def open_connection(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S))

    def send_request(self, path, body=None, headers=None, connection=None):
        """Return the result of a GET, or of a POST of `body`, which is JSON-encoded if a dict."""
        if connection is None:
            with self.open_connection() as connection:
                return self.send_request(path, body, headers, connection)
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        response = connection.getresponse()
        return HttpResult(response.status, response.read())

    def get_health(self):
        return self.send_request("/health").parse_json()


@contextmanager
def start_server(*arguments, command=(sys.executable, "-m", "safro_cli"), **popen_options):
    """Yield a ServerProcess that answers requests, and stop it on exit."""
    command = [*command, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **popen_options) as process:
        try:
            first_line = process.stderr.readline()
            match = re.search(r"http://127\.0\.0\.1:(\d+)", first_line)
            assert match, first_line + process.stderr.read()
            server = ServerProcess(process, int(match[1]))
            server.get_health()
            yield server
        finally:
            process.terminate()
            process.wait(TIMEOUT_S)


def read_log(directory):
    """Return the complete records of a decision log."""
    contents = (path.read_bytes() for path in sorted(directory.rglob("*.jsonl")))
    return [json.loads(line) for content in contents for line in content.split(b"\n")[:-1]]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"not true within {TIMEOUT_S} s"
        time.sleep(0.05)
