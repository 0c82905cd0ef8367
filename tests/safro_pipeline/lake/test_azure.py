"""The commands, each with its own JVM, on a log and a lake in Azurite."""

import subprocess
import sys

import pytest

from safro.lake import storage
from tests.support.cloud_emulators import AZURE_KEY
from tests.support.logs import read_table
from tests.support.small_lake import publish_user, read_users

pytestmark = pytest.mark.slow


def run_command(*arguments):
    command = [
        sys.executable,
        "-m",
        "safro_cli",
        *map(str, arguments),
        "--set=spark.class_archive=false",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert AZURE_KEY not in result.stdout + result.stderr


def test_spark_compacts_a_table(azure_container, tmp_path):
    for user_id in ("ann", "bob"):
        lake = publish_user(f"{azure_container}/compacted", user_id, append=True)
    run_command("vacuum", "--keep-days=0", "--lake", lake.location)
    assert len(storage.walk_files(lake.get_path("activity", "day=2026-03-01"))) == 1
    assert read_users(lake) == ["ann", "bob"]


@pytest.mark.ci
def test_labels_equal_those_of_a_local_lake(azure_container, cli, tmp_path):
    options = ("--set", "labels.related=lexical")
    for log in (f"{azure_container}/log", tmp_path / "log"):
        assert cli("simulate", log, "--users", 100, "--days", 3).code == 0
    assert cli("label", tmp_path / "log", "--lake", tmp_path / "lake", *options).code == 0
    lake = f"{azure_container}/lake"
    run_command("label", f"{azure_container}/log", "--lake", lake, *options)
    assert read_table(lake, "labels") == read_table(tmp_path / "lake", "labels")
    files = [file for file, _ in storage.walk_files(lake)]
    assert not any(AZURE_KEY.encode() in storage.read_bytes(file) for file in files)
