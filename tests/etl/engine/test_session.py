import os
import subprocess
import sys
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import psutil
import pytest

from etl.engine import jars
from etl.engine.java import JavaRuntime, inspect_java
from etl.settings import SparkSettings
from safro.errors import InputError, SettingsError

START_SPARK = """
import sys
from etl.settings import SparkSettings
from etl.engine.session import start_spark
spark = start_spark(SparkSettings.model_validate_json(sys.argv[1]), [])
print(spark.range(3).count())
"""


def run_spark_job(settings):
    command = [sys.executable, "-c", START_SPARK, settings.model_dump_json()]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("cpu_count", "memory_mb", "heap_mb", "task_slot_count"),
    [(64, 4096, 1365, 2), (2, 24_000, 3072, 2), (64, 262_144, 32_768, 64), (4, 1024, 512, 1)],
)
def test_local_spark_fits_the_memory_limit(cpu_count, memory_mb, heap_mb, task_slot_count):
    java = JavaRuntime("", cpu_count, memory_mb)
    assert (java.heap_mb, java.task_slot_count) == (heap_mb, task_slot_count)


def test_inspect_java_reports_the_cpus_that_the_jvm_may_use(monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:ActiveProcessorCount=7")
    assert inspect_java().cpu_count == 7


@pytest.mark.parametrize("script", [None, "echo 'openjdk version \"11.0.2\"' >&2"])
def test_inspect_java_refuses_a_missing_or_old_java(tmp_path, monkeypatch, script):
    if script:
        java = tmp_path / "bin" / "java"
        java.parent.mkdir()
        java.write_text(f"#!/bin/sh\n{script}\n")
        java.chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(InputError):
        inspect_java()


def test_list_user_jars_refuses_a_directory_without_delta(tmp_path):
    zipfile.ZipFile(tmp_path / "other.jar", "w").close()
    with pytest.raises(SettingsError):
        jars.list_user_jars((str(tmp_path),))


def wait_for_jvm_exit(marker):
    def has_marker(process):
        return str(marker) in " ".join(process.info["cmdline"] or ())

    psutil.wait_procs(list(filter(has_marker, psutil.process_iter(["cmdline"]))), timeout=300)


@pytest.mark.slow
def test_damaged_class_archive_is_ignored_and_deleted(spark, tmp_path, monkeypatch):
    settings = SparkSettings(jars=jars.JarCache().list_jars())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert run_spark_job(settings).stdout == "3\n"
    wait_for_jvm_exit(tmp_path)
    (archive,) = tmp_path.rglob("*.jsa")

    damage = b"\xff" * (1 << 20)
    archive.chmod(0o600)
    with archive.open("r+b") as file:
        file.seek(archive.stat().st_size // 2)
        file.write(damage)
    assert run_spark_job(settings).stdout == "3\n"
    wait_for_jvm_exit(tmp_path)
    assert not archive.exists()


@pytest.mark.slow
def test_unavailable_maven_mirror_is_a_transient_error(tmp_path, monkeypatch):
    class UnavailableHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

        do_HEAD = do_GET

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with HTTPServer(("127.0.0.1", 0), UnavailableHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        (tmp_path / "ivy.xml").write_text(
            '<ivysettings><settings defaultResolver="mirror"/><resolvers><ibiblio name="mirror" '
            f'm2compatible="true" root="http://127.0.0.1:{server.server_port}/"/></resolvers>'
            "</ivysettings>"
        )
        conf = {"spark.jars.ivySettings": str(tmp_path / "ivy.xml")}
        result = run_spark_job(SparkSettings(conf=conf))
        server.shutdown()
    assert "safro.errors.DownloadError" in result.stderr


def test_importing_etl_disables_the_model_hubs_telemetry():
    script = "import etl, huggingface_hub.constants as c; print(c.HF_HUB_DISABLE_TELEMETRY)"
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"True\n"
