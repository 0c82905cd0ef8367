"""What release e7368b4 stored opens whole, and the nightly commands continue from it."""

import hashlib
import json
import shutil
from datetime import date
from pathlib import Path

import pytest

from safro import Histories, Ranker
from safro.lake.manifest import Manifest
from tests.support.logs import assert_labels_have_next_query_and_context, read_table

ARCHIVE = Path(__file__).parents[2] / "fixtures" / "format_2.tar.xz"
FORGOTTEN_USERS = {"u0000007", "202"}
NEXT_DAY = date(2025, 3, 11)


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    """Work in a copy of the archive, which `fixtures/create_format_2.py` describes."""
    shutil.unpack_archive(ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_command(cli, format_2):
    def run_successfully(command):
        result = cli(*command.split())
        assert result.code == 0, result.stderr
        return result.stdout

    return run_successfully


def read_approximately(lake, table):
    """Another processor wrote the archive, and may round `log` and `exp` differently."""
    return [
        {name: pytest.approx(v, rel=1e-12) if type(v) is float else v for name, v in row.items()}
        for row in read_table(lake, table)
    ]


def assert_decisions_are_as_released(ranker):
    decisions = json.loads(Path("decisions.json").read_text())
    assert {expected["model"] for expected in decisions} == {"first", "second", "production"}
    for expected in decisions:
        decision = ranker.rank(**expected["request"])
        assert decision.model == expected["model"]
        assert decision.weights.tolist() == expected["weights"]
        assert decision.order.tolist() == expected["order"]


def test_every_table_is_exported_as_released(cli_without_spark, format_2):
    manifest_bytes = Path("lake/manifest.json").read_bytes()
    for table, expected in json.loads(Path("tables.json").read_text()).items():
        lines = cli_without_spark("export", table, "--lake", "lake", "--format", "jsonl").stdout
        rows = [json.loads(line) for line in lines.split("\n") if line]
        rows = [{name: row[name] for name in expected["columns"]} for row in rows]
        digest = hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()
        assert (len(rows), digest) == (expected["row_count"], expected["sha256"]), table
    assert Path("lake/manifest.json").read_bytes() == manifest_bytes


def test_status_models_and_report_read_the_stored_records(cli_without_spark, format_2):
    status = json.loads(cli_without_spark("status", "--json", "--lake", "lake").stdout)
    assert (status["promoted"], status["canary"], status["searches"]) == ("first", "second", 1085)
    runs = json.loads(cli_without_spark("models", "--json", "--lake", "lake").stdout)
    assert [run["run_id"] for run in runs] == ["first", "second"]
    assert cli_without_spark("report", "--lake", "lake").code == 0
    assert "second" in Path("lake/report.html").read_text()


@pytest.mark.parametrize("source", ["lake", "bundle"])
def test_ranker_decides_as_released(format_2, source):
    load = Ranker.load if source == "lake" else Ranker.from_bundle
    assert_decisions_are_as_released(load(source))


def test_histories_are_as_released(format_2):
    histories = Histories.load("lake")
    for expected in json.loads(Path("decisions.json").read_text()):
        assert histories.get(expected["request"]["user_id"]) == expected["request"]["history"]


@pytest.mark.slow
@pytest.mark.ci
def test_next_night_equals_a_backfill_and_rollout_and_train_continue(run_command):
    inputs = (
        f"inputs/log inputs/queries.csv inputs/served inputs/next --through {NEXT_DAY} "
        "--feedback inputs/feedback.csv --activity inputs/activity.csv"
    )
    run_command(f"label {inputs} --lake lake")
    assert_labels_have_next_query_and_context("lake")
    accounts = Manifest.read("lake").ingest
    assert accounts["log"].rejected["forgotten"] > len(FORGOTTEN_USERS)
    assert accounts["log"].kept == Manifest.read("lake").days[NEXT_DAY].searches
    assert accounts["feedback"].kept == accounts["activity"].kept == 0
    assert FORGOTTEN_USERS.isdisjoint(row["user_id"] for row in read_table("lake", "events"))

    run_command(f"label {inputs} --lake backfill --set labels.related=lexical")
    run_command("forget --users inputs/forgotten.txt --lake backfill")
    for table in ("events", "feedback", "activity", "searches", "user_days", "labels"):
        assert read_table("lake", table) == read_approximately("backfill", table), table
    run_command("label --lake backfill")  # updates the feedback records after `forget`
    migrated, backfill = Manifest.read("lake"), Manifest.read("backfill")
    assert (migrated.format_version, migrated.settings["input"]) == (3, backfill.settings["input"])
    actual, expected = (
        [d.objectives for d in m.feedback_days.values()] for m in (migrated, backfill)
    )
    assert actual == expected != []
    assert_decisions_are_as_released(Ranker.load("lake"))

    run_command("rollout --lake lake")
    (evidence_path,) = Path("lake/rollouts").glob("canary-*.json")
    assessments = json.loads(evidence_path.read_text())["assessments"]
    assert [each["day"] for each in assessments] == ["2025-03-09", "2025-03-10", "2025-03-11"]

    run_command("train --lake lake --run-id third --set evaluation.min_query_users=5")
    assert max(row["day"] for row in read_table("lake", "examples")) > date(2025, 3, 8)
    assert Ranker.load("lake", model="third").rank("kitten", [[0.5] * 4]).model == "third"
    status = json.loads(run_command("status --json --lake lake"))
    assert (status["promoted"], status["canary"]) == ("first", "second")
