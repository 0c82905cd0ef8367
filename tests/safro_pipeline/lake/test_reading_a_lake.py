import csv
import io
import json
import os
import subprocess
import sys

import pytest

from tests.support.logs import get_day, read_table


def test_csv_has_the_documented_formats_and_escapes_formulas(cli, first_lake):
    rows = list(csv.DictReader(io.StringIO(cli("export", "labels", "--lake", first_lake).stdout)))
    assert [row["ts"][:19] for row in rows] == sorted(row["ts"][:19] for row in rows)
    queries = [row["query"] for row in rows if row["user_id"] == "'=formulas"]
    assert queries == ["'=1+1", "'+cmd", "'-2", "'@sum", "a;=1", 'say "hi",\nthere']
    (last_row,) = (row for row in rows if row["user_id"] == "night owl")
    assert (last_row["ts"], last_row["retained"], last_row["final"]) == (
        "2026-02-24T23:59:50Z",
        "",
        "false",
    )


def test_export_as_json_lines_keeps_values_unchanged(cli, first_lake):
    lines = cli("export", "labels", "--lake", first_lake, "--format", "jsonl").stdout.splitlines()
    exact = ("query", "user_id", "satisfaction", "retained")
    assert [[row[name] for name in exact] for row in map(json.loads, lines)] == [
        [row[name] for name in exact] for row in read_table(first_lake, "labels")
    ]


def test_status_needs_neither_spark_nor_torch(first_lake):
    program = (
        "import sys; from safro_cli.main import main; main(sys.argv[1:], standalone_mode=False); "
        "assert not {'pyspark', 'torch'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", program, "status", "--json", "--lake", first_lake]
    status = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (status["through"], status["promoted"], status["verdict"]) == (
        str(get_day(4)),
        None,
        None,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["label", "nowhere.csv"], "There is no file at nowhere.csv"),
        (["label", "--through", "2999-01-01"], "in the future"),
        (["label", "--set", "labels.alpah=1"], "Did you mean labels.alpha?"),
        (["label", "--set", "labels.alpha=2"], "Bad setting labels.alpha = 2"),
        (["label", "--set", "timezone=Mars"], "not an IANA time zone"),
        (["label", "--config", "nowhere.toml"], "no settings file"),
        (["train", "--set", "labels.alpha=0.1"], "labels.alpha: the lake has 0.5, not 0.1"),
        (["train"], "no candidates"),
        (["export", "examples"], "no examples yet"),
        (["forget", "--users", "nowhere.txt"], "There is no file"),
    ],
)
def test_bad_usage_exits_2_and_changes_nothing(cli, first_lake, arguments, message):
    def list_modification_times():
        files = (file for file in first_lake.rglob("*") if file.is_file() and file.name != ".lock")
        return {file: file.stat().st_mtime_ns for file in files}

    before = list_modification_times()
    result = cli(*arguments, "--lake", first_lake)
    assert (result.code, message in result.stderr) == (2, True), result.stderr
    assert list_modification_times() == before


def test_newer_format_is_refused(cli, lake):
    (lake / "manifest.json").write_text('{"format_version": 4}')
    result = cli("status", "--lake", lake)
    assert (result.code, "format version 4" in result.stderr) == (2, True)


def test_dry_run_shows_rows_and_makes_no_lake(cli, first_lake, tmp_path):
    result = cli("label", first_lake.parent / "log.csv", "--dry-run", "--lake", tmp_path / "new")
    assert "rejected: empty_query 1" in result.stdout
    assert "2026-02-20T" in result.stdout
    assert not (tmp_path / "new").exists()


def test_label_with_nothing_to_do_needs_no_java(lake, tmp_path):
    command = [
        sys.executable,
        "-m",
        "safro_cli",
        "label",
        "--lake",
        lake,
        "--through",
        str(get_day(4)),
    ]
    environment = os.environ | {"JAVA_HOME": str(tmp_path / "no java")}
    assert subprocess.run(command, env=environment, capture_output=True).returncode == 0
