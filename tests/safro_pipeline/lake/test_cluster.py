"""The commands on a standalone cluster of two workers, with log and lake on a local S3 server."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyspark
import pytest

from safro import Ranker
from safro.lake import storage
from tests.support.logs import read_table
from tests.support.s3_server import LOOPBACK, SECRET_KEY, find_free_port, start_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def master_url(bucket, tmp_path_factory):
    spark_class, port = Path(pyspark.__file__).parent / "bin" / "spark-class", find_free_port()
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("SPARK_HOME", str(spark_class.parents[1]))
        patch.setenv("SPARK_LOCAL_IP", LOOPBACK)

        def start_daemon(class_name, rpc_port, *arguments):
            address = ["--host", LOOPBACK, "--port", rpc_port, "--webui-port", find_free_port()]
            command = [spark_class, f"org.apache.spark.deploy.{class_name}", *address, *arguments]
            start_server(stack, rpc_port, *command)

        url = f"spark://{LOOPBACK}:{port}"
        start_daemon("master.Master", port)
        for _ in range(2):
            options = [
                "--cores",
                1,
                "--memory",
                "2g",
                "--work-dir",
                tmp_path_factory.mktemp("work"),
            ]
            start_daemon("worker.Worker", find_free_port(), *options, url)
        yield url


def test_cluster_and_s3_give_the_local_labels_and_a_ranker(cli, bucket, master_url, tmp_path):
    for log in (f"{bucket}/log", tmp_path / "log"):
        assert cli("simulate", log, "--users", 300, "--days", 8).code == 0
    assert cli("label", tmp_path / "log", "--lake", tmp_path / "lake").code == 0
    lake = f"{bucket}/lake"

    def run_on_cluster(*arguments):
        options = ["--lake", lake, "--set", f"spark.master={master_url}"]
        command = [sys.executable, "-m", "safro_cli", *map(str, arguments), *options]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert SECRET_KEY not in result.stdout + result.stderr
        return result.stdout

    run_on_cluster("run", f"{bucket}/log")
    labels = read_table(lake, "labels")
    assert labels == read_table(tmp_path / "lake", "labels")
    assert json.loads(run_on_cluster("status", "--json"))["verdict"]
    decision = Ranker.load(lake, model="latest").rank(query="q", scores=np.ones((3, 4)))
    assert decision.weights.sum() == pytest.approx(1)

    (tmp_path / "ids").write_text(read_table(lake, "examples")[0]["user_id"])
    assert "was trained on them" in run_on_cluster("forget", "--users", tmp_path / "ids")
    assert 0 < len(read_table(lake, "labels")) < len(labels)
    files = [file for file, _ in storage.walk_files(lake)]
    assert not any(SECRET_KEY.encode() in storage.read_bytes(file) for file in files)
