"""Real processes, killed or out of disk space. Each starts its own Spark, so most are slow."""

import os
import signal
import subprocess
import sys
import time

import pytest

from etl.tables.lock import acquire_lock
from tests.support.logs import get_day, get_time, read_table, write_parquet

NEW_ROW = ("night owl", get_time(5, 20), "red shoes sale")


def start_command(*arguments, **options):
    command = [sys.executable, "-m", "safro_cli", *map(str, arguments)]
    return subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
    )


def wait_for_output(process, text):
    assert any(text in line for line in process.stderr), f"exited without printing {text!r}"


def kill_process_group(process):
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


@pytest.fixture
def label_arguments(lake, tmp_path):
    return (
        "label",
        write_parquet(tmp_path / "log.parquet", [NEW_ROW]),
        "--lake",
        lake,
        "--through",
        get_day(5),
    )


def assert_a_rerun_finishes(cli, label_arguments, lake, before):
    assert read_table(lake, "labels") == before
    assert cli(*label_arguments).code == 0
    assert len(read_table(lake, "labels")) == len(before) + 1
    assert [event["query"] for event in read_table(lake, "events")].count(NEW_ROW[2]) == 1


def test_second_run_waits_and_a_killed_one_leaves_no_lock(lake, label_arguments):
    with acquire_lock(str(lake)):
        second = start_command(*label_arguments)
        wait_for_output(second, "Another run is writing")
    wait_for_output(second, "Starting Spark")
    kill_process_group(second)
    with acquire_lock(str(lake)):
        pass


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("step", ["Reading", "Labelling", "Validating", "Committing", "committed"])
def test_label_can_be_rerun_after_a_kill_at_any_step(cli, lake, label_arguments, step):
    before, process = read_table(lake, "labels"), start_command(*label_arguments)
    wait_for_output(process, "Committing" if step == "committed" else step)
    while step == "committed" and not any(lake.glob("*/_delta_log/*1.json")):
        time.sleep(0.005)
    kill_process_group(process)
    assert_a_rerun_finishes(cli, label_arguments, lake, before)


@pytest.mark.slow
@pytest.mark.ci
def test_label_exits_1_on_a_full_disk_and_can_be_rerun(cli, lake, label_arguments, tmp_path):
    mount_point = tmp_path / "mount_point"
    mount_point.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", mount_point]).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        subprocess.run(["cp", "-r", lake, mount_point], check=True)
        lake, before = mount_point / "lake", read_table(lake, "labels")
        label_arguments = (*label_arguments[:3], lake, *label_arguments[4:])
        disk = os.statvfs(mount_point)
        (mount_point / "filler").write_bytes(bytes(disk.f_bavail * disk.f_frsize - 64_000))
        result = cli(*label_arguments)
        assert (result.code, "The disk is full" in result.stderr) == (1, True)
        (mount_point / "filler").unlink()
        assert_a_rerun_finishes(cli, label_arguments, lake, before)
    finally:
        subprocess.run(["umount", "--lazy", mount_point], check=True)


@pytest.mark.parametrize(
    ("script", "message"),
    [(None, "Java was not found"), ("echo 'openjdk version \"11.0.2\"' >&2", "is Java 11")],
)
def test_missing_or_wrong_java_is_explained(label_arguments, tmp_path, script, message):
    if script:
        java = tmp_path / "bin" / "java"
        java.parent.mkdir()
        java.write_text(f"#!/bin/sh\n{script}\n")
        java.chmod(0o755)
    process = start_command(*label_arguments, env=os.environ | {"JAVA_HOME": str(tmp_path)})
    _, stderr = process.communicate()
    assert (process.returncode, message in stderr, "Traceback" in stderr) == (2, True, False)
