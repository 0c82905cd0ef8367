"""A SeaweedFS S3 server on loopback, and a proxy that injects server errors in front of it."""

import http.client
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pyarrow.fs import S3FileSystem

LOOPBACK = "127.0.0.1"
ACCESS_KEY, SECRET_KEY = "tester", "a-secret-for-the-test-server"
_ERROR_BODY = b"<Error><Code>ServiceUnavailable</Code><Message>injected</Message></Error>"


def find_free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def start_server(stack, port, *command):
    """Run `command` until `stack` closes, and wait until it listens on `port`."""
    output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), **output))
    stack.callback(process.kill)
    while process.poll() is None:
        with socket.socket() as client:
            if client.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(0.5)
    pytest.fail(f"{command[:2]} did not start")


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """The URI of an empty bucket. The AWS_* variables name its server and nothing else."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    port, directory = find_free_port(), tmp_path_factory.mktemp("s3")
    environment = {
        "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{port}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        services = ("master", "volume", "filer")
        start_server(
            stack,
            port,
            *("weed", "server", "-s3", f"-dir={directory}", f"-s3.port={port}"),
            *(f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}", "-master.telemetry=false"),
            *(f"-{service}.port={find_free_port()}" for service in services),
            *(f"-{service}.port.grpc={find_free_port()}" for service in ("s3", *services)),
            *("-master.volumeSizeLimitMB=100", "-s3.port.iceberg=0"),
        )
        S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=SECRET_KEY,
            region="us-east-1",
            endpoint_override=environment["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        ).create_dir("team")
        yield "s3://team"


class FaultProxy(ThreadingHTTPServer):
    """Forwards every request, but answers 503 to those for which `should_fail` is true."""

    def __init__(self, upstream):
        super().__init__((LOOPBACK, 0), _ProxyHandler)
        self.upstream = upstream
        self.should_fail = lambda method, path: False


class _ProxyHandler(BaseHTTPRequestHandler):
    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        connection = http.client.HTTPConnection(self.server.upstream)
        connection.request(self.command, self.path, body, dict(self.headers))
        response = connection.getresponse()
        status, headers, content = response.status, response.getheaders(), response.read()
        if self.server.should_fail(self.command, self.path):
            status, headers, content = 503, [], _ERROR_BODY
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request


@pytest.fixture
def fault_proxy(bucket, monkeypatch):
    with FaultProxy(os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{LOOPBACK}:{proxy.server_port}")
        yield proxy
        proxy.shutdown()
