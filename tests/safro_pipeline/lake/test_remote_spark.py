"""The commands and `label_searches` through a local Spark Connect server, and on two executors."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pyspark
import pytest
from deltalake import write_deltalake

from tests.support.logs import read_table, write_csv
from tests.support.s3_server import LOOPBACK, find_free_port

pytestmark = [pytest.mark.slow, pytest.mark.ci]

# Runs each command of argv[1]. The log is tiny, so tasks are made smaller in order to shuffle.
RUN_COMMANDS = """
import json, sys
from pyspark import SparkContext
from etl.engine import tasks
from expectations import tables
from safro_cli.main import main
tasks._MIN_TASK_BYTES = tables.MAX_DRIVER_FILE_BYTES = tables.MAX_DRIVER_FRAME_BYTES = 1
for arguments in json.loads(sys.argv[1]):
    if code := main(arguments, standalone_mode=False):
        sys.exit(code)
context = SparkContext._active_spark_context
print("SparkContext:", context and len(context._jsc.sc().statusTracker().getExecutorInfos()) - 1)
"""
CUSTOM_EXPECTATIONS = """[
{table="labels", type="expect_column_mean_to_be_between", kwargs={column="gap_s", min_value=1}},
{table="labels", type="expect_column_values_to_not_be_null", kwargs={column="query"}},
]"""
LABEL_SEARCHES = """
import sys
import pyarrow.parquet as pq
from pyspark.sql import SparkSession
from etl.notebook import label_searches
spark = SparkSession.builder.remote(sys.argv[1]).getOrCreate()
pq.write_table(label_searches(spark.read.parquet(sys.argv[2])).toArrow(), sys.argv[3])
"""


def run_python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def run_commands(url, lake, *commands):
    options = ["--lake", lake, "--set", f"spark.master={url}"]
    return run_python(RUN_COMMANDS, json.dumps([list(map(str, [*c, *options])) for c in commands]))


@pytest.fixture(scope="module")
def local_lake(cli, tmp_path_factory):
    """A simulated log in `log`, labelled by local Spark with the default, semantic rule."""
    directory = tmp_path_factory.mktemp("connect")
    assert cli("simulate", directory / "log", "--users", 150, "--days", 12).code == 0
    assert cli("label", directory / "log", "--lake", directory / "lake").code == 0
    return directory / "lake"


def test_commands_give_the_results_of_local_spark(cli, connect_server, local_lake, tmp_path):
    lake, log = tmp_path / "lake", local_lake.with_name("log")
    files = sorted(log.rglob("*.parquet"))
    write_deltalake(tmp_path / "delta_log", pq.read_table(files[-1]))
    labels = read_table(local_lake, "labels")
    user_ids = sorted({row["user_id"] for row in labels})
    arms = [(user_id, "ab"[index % 2]) for index, user_id in enumerate(user_ids)]
    analyses = [
        ("study", "--json", "--set", "study.outcome_days=2"),
        ("experiment", write_csv(tmp_path / "arms.csv", arms, ("user_id", "arm")), "--json"),
    ]
    analyses[1] += ("--start", labels[len(labels) // 2]["day"])
    result = run_commands(
        connect_server, lake, ("label", *files[:-1], tmp_path / "delta_log"), *analyses
    )
    assert result.returncode == 0, result.stderr
    assert read_table(lake, "labels") == labels
    for name, *options in analyses:
        assert cli(name, *options, "--lake", local_lake).code == 0
        actual, expected = (
            json.loads(
                (path / f"{name}.json").read_text(), parse_float=lambda x: round(float(x), 6)
            )
            for path in (lake, local_lake)
        )
        assert actual == expected

    late_rows = [(user_ids[1], labels[0]["ts"].isoformat(), "late query")]
    (tmp_path / "ids").write_text(user_ids[0])
    result = run_commands(
        connect_server,
        lake,
        ("check", f"--set=quality.expectations={CUSTOM_EXPECTATIONS}"),
        ("train", "--step", "examples", "--run-id", "first"),
        (
            "label",
            write_csv(tmp_path / "late.csv", late_rows),
            f"--set=quality.expectations={CUSTOM_EXPECTATIONS}",
        ),
        ("vacuum",),
        ("forget", "--users", tmp_path / "ids"),
    )
    assert result.returncode == 0, result.stderr
    assert "Compacting events" in result.stderr and "SparkContext: None" in result.stdout
    for table in ("events", "labels", "examples", "history"):
        remaining = {row["user_id"] for row in read_table(lake, table)}
        assert remaining and user_ids[0] not in remaining


def test_rollout_analyses_the_canary_through_the_server(connect_server, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "fixtures" / "format_2.tar.xz", tmp_path)
    label = ("label", tmp_path / "inputs" / "next", "--through", "2025-03-11")
    result = run_commands(connect_server, tmp_path / "lake", label, ("rollout",))
    assert result.returncode == 0, result.stderr
    (evidence,) = tmp_path.glob("lake/rollouts/canary-*.json")
    assert json.loads(evidence.read_text())["assessments"][-1]["day"] == "2025-03-11"


def test_two_executors_give_the_labels_of_local_spark(local_lake, tmp_path, monkeypatch):
    spark_home = tmp_path / "spark"  # the workers write below it
    spark_home.mkdir()
    for name in ("bin", "jars", "python"):
        (spark_home / name).symlink_to(Path(pyspark.__file__).with_name(name))
    monkeypatch.setenv("SPARK_HOME", str(spark_home))
    monkeypatch.setenv("SPARK_SCALA_VERSION", "2.13")
    monkeypatch.setenv("SPARK_LOCAL_IP", LOOPBACK)
    label = ("label", local_lake.with_name("log"))
    result = run_commands("local-cluster[2,1,1024]", tmp_path / "lake", label)
    assert result.stdout == "SparkContext: 2\n", result.stderr
    assert read_table(tmp_path / "lake", "labels") == read_table(local_lake, "labels")


def test_label_searches_gives_the_labels_of_local_spark(connect_server, local_lake, tmp_path):
    output = tmp_path / "labels.parquet"
    result = run_python(LABEL_SEARCHES, connect_server, local_lake.with_name("log"), output)
    assert result.returncode == 0, result.stderr
    order = [(name, "ascending") for name in ("ts", "user_id", "query", "search_id")]
    assert pq.read_table(output).sort_by(order).to_pylist() == read_table(local_lake, "labels")


def test_task_error_on_the_server_is_reported_without_its_message(connect_server):
    script = """
import sys
from etl.engine.session import start_spark
from etl.engine.tasks import run_tasks
from etl.settings import SparkSettings
from safro_cli.failures import classify_failure
spark = start_spark(SparkSettings(master=sys.argv[1]), [])
cast = spark.sql("SELECT CAST(concat('private query', id) AS int) FROM range(1)")
for fail in (lambda: run_tasks(spark, {}.__getitem__, ["private query"]), cast.collect):
    try:
        fail()
    except Exception as error:
        print(classify_failure(error).message)
"""
    output = run_python(script, connect_server).stdout
    assert "KeyError at" in output and "CAST_INVALID_INPUT" in output
    assert "private query" not in output


def test_unreachable_server_exits_1_and_hides_the_parameters(local_lake):
    url = f"sc://{LOOPBACK}:{find_free_port()}/;user_agent=hidden"
    result = run_commands(url, local_lake, ("check",))
    assert (result.returncode, "did not answer" in result.stderr) == (1, True)
    assert "hidden" not in result.stderr
