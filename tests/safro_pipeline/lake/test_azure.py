"""The commands, each with its own JVM, on a log and a lake in Azurite."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from safro import Ranker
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


def test_spark_compacts_a_table(azure_container):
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


def test_run_and_forget_continue_a_released_lake(azure_container, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "fixtures/format_2.tar.xz", tmp_path)
    root = f"{azure_container}/released"
    for path in filter(Path.is_file, tmp_path.rglob("[!.]*")):
        storage.write_bytes(f"{root}/{path.relative_to(tmp_path)}", path.read_bytes())
    lake = f"{root}/lake"

    run_command("run", f"{root}/inputs/next", "--through=2025-03-11", "--lake", lake)
    assert Ranker.load(lake, model="latest").model not in ("first", "second")
    user_id = read_table(lake, "examples")[0]["user_id"]
    storage.write_bytes(f"{root}/ids", user_id.encode())
    run_command("forget", "--users", f"{root}/ids", "--lake", lake)
    assert user_id not in {row["user_id"] for row in read_table(lake, "events")}
