"""Azurite and fake-gcs-server on loopback.

Each fixture names its server and its credentials, so that no client looks for any others.
"""

import base64
import http.client
import json
import os
import shutil
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from pyarrow.fs import AzureFileSystem

from tests.support.s3_server import LOOPBACK, find_free_port, start_server

AZURE_KEY = base64.b64encode(b"a-key-for-the-test-server").decode()


@contextmanager
def run_emulator(port, command, prefix, environment):
    """Run `command`, with `environment` in place of the variables that start with `prefix`."""
    if not shutil.which(command[0]):
        pytest.skip(f"needs `{command[0]}` on PATH")
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        for name in [name for name in os.environ if name.startswith(prefix)]:
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        start_server(stack, port, *command)
        yield


@pytest.fixture(scope="module")
def azure_container():
    """The URI of an empty container."""
    port = find_free_port()
    command = ["azurite-blob", "--blobHost", LOOPBACK, "--blobPort", port, "--disableTelemetry"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    environment = {
        "AZURITE_ACCOUNTS": f"search:{AZURE_KEY}",
        "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY,
        "AZURE_STORAGE_ENDPOINT": f"http://{LOOPBACK}:{port}/search",
        "AZURE_ALLOW_HTTP": "true",
    }
    with run_emulator(port, command, "AZURE_", environment):
        AzureFileSystem(
            "search",
            account_key=AZURE_KEY,
            blob_storage_authority=f"{LOOPBACK}:{port}",
            dfs_storage_authority=f"{LOOPBACK}:{port}",
            blob_storage_scheme="http",
            dfs_storage_scheme="http",
        ).create_dir("team")
        yield "abfss://team@search.dfs.core.windows.net"


@pytest.fixture(scope="module")
def google_bucket(tmp_path_factory):
    """The URI of an empty bucket."""
    port, data_directory = find_free_port(), tmp_path_factory.mktemp("gcs")
    (data_directory / "team").mkdir()
    with ThreadingHTTPServer((LOOPBACK, 0), _XmlUploadAdapter) as adapter:
        adapter.upstream = f"{LOOPBACK}:{port}"
        threading.Thread(target=adapter.serve_forever, daemon=True).start()
        host = f"{LOOPBACK}:{adapter.server_port}"
        command = ["fake-gcs-server", "-scheme=http", f"-host={LOOPBACK}", f"-port={port}"]
        command += [f"-public-host={host}", f"-external-url=http://{host}"]
        command += ["-backend=memory", f"-data={data_directory}"]
        environment = {
            "GOOGLE_BASE_URL": f"http://{host}",
            "GOOGLE_SKIP_SIGNATURE": "true",
            "GOOGLE_BEARER_TOKEN": "a-token-for-the-test-server",
        }
        with run_emulator(port, command, "GOOGLE_", environment):
            yield "gs://team"
        adapter.shutdown()


class _XmlUploadAdapter(BaseHTTPRequestHandler):
    """Forwards requests to fake-gcs-server, which takes uploads only through the JSON API."""

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        connection = http.client.HTTPConnection(self.server.upstream)
        is_xml_upload = self.command == "PUT" and not self.path.startswith("/upload/")
        if is_xml_upload:
            connection.request("POST", *self.convert_upload(body))
        else:
            connection.request(self.command, self.path, body, dict(self.headers))
        response = connection.getresponse()
        headers, content = response.getheaders(), response.read()
        if is_xml_upload and response.status == 200:
            stored = json.loads(content)
            headers += [("ETag", stored["etag"]), ("x-goog-generation", stored["generation"])]
        self.send_response_only(response.status)
        for name, value in headers:
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def convert_upload(self, body):
        _, bucket, key = unquote(self.path).split("/", 2)
        path = f"/upload/storage/v1/b/{bucket}/o?uploadType=multipart"
        if generation := self.headers.get("x-goog-if-generation-match"):
            path += f"&ifGenerationMatch={generation}"
        parts = (json.dumps({"name": key}).encode(), body)
        content = b"".join(b"--boundary\r\n\r\n%b\r\n" % part for part in parts) + b"--boundary--"
        return path, content, {"Content-Type": "multipart/related; boundary=boundary"}

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = forward_request
