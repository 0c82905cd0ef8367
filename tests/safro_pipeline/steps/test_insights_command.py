"""`safro insights`, from a log to each output."""

import csv
import io
import json
import shutil
from datetime import date

import pytest

from safro.lake.manifest import Manifest
from safro_pipeline.steps import insights as insights_step
from tests.support.logs import ALWAYS, get_day, get_time, write_csv

HOSTILE = '=a1,"x" <b>`y`</b> \x1b[m => #'
USER_COUNT = 20  # the default of evaluation.min_query_users


@pytest.fixture(scope="module")
def labelled_lake(cli, tmp_path_factory):
    """Three queries always fail. One of them, and the rewrite of another, lack one user."""
    directory, rows = tmp_path_factory.mktemp("insights"), []
    for user in range(USER_COUNT):
        visits = [
            *([f"fine {n}"] for n in range(4)),
            [HOSTILE, "@sum(a1)"],
            [["Red  Couch", "ｒｅｄ couch"][user % 2], "red sofa" if user else "secret rewrite"],
            ["secret query" if user else "other", "fine 0"],
        ]
        rows += [
            (f"user {user}", get_time(day, 60 * step), query, "secret" if user else "other")
            for day, visit in enumerate(visits, start=1)
            for step, query in enumerate(visit)
        ]
    log = write_csv(directory / "log.csv", rows, ("user_id", "ts", "query", "context_town"))
    result = cli("label", log, "--lake", directory / "lake", "--through", get_day(11), *ALWAYS)
    assert result.code == 0, result.stderr
    return directory / "lake"


@pytest.fixture
def lake(labelled_lake, tmp_path):
    return shutil.copytree(labelled_lake, tmp_path / "lake")


def read_outputs(lake):
    return (lake / "insights.json").read_text() + (lake / "report.html").read_text()


def test_only_frequent_queries_appear_and_they_stay_text(cli, lake):
    result = cli("insights", "--lake", lake)
    stored = json.loads((lake / "insights.json").read_text())
    assert {q["query"]: [r["query"] for r in q["rewrites"]] for q in stored["queries"]} == {
        HOSTILE: ["@sum(a1)"],
        "red couch": [],
    }
    assert [(each["query"], each["context"]) for each in stored["regressions"]] == [(None, {})]
    assert HOSTILE.replace("\x1b", r"\x1b") in result.stdout
    assert "couch" not in result.stderr

    assert cli("report", "--lake", lake).code == 0
    assert "&lt;b&gt;`y`&lt;/b&gt;" in read_outputs(lake)
    assert "secret" not in result.stdout + read_outputs(lake)
    (row,) = csv.DictReader(io.StringIO(cli("insights", "--lake", lake, "--synonyms=csv").stdout))
    assert (row["query"], row["rewrite"], row["users"]) == (f"'{HOSTILE}", "'@sum(a1)", "20")


@pytest.mark.slow
@pytest.mark.ci
def test_forget_removes_a_query_that_becomes_rare(cli, lake, tmp_path):
    options = ("--lake", lake, "--set", f"evaluation.min_query_users={USER_COUNT - 1}")
    rules = cli("insights", *options, "--synonyms=solr").stdout.splitlines()
    assert "red couch => red couch, red sofa" in rules
    cli("report", "--lake", lake)
    assert "secret query" in (lake / "report.html").read_text()

    (tmp_path / "users.txt").write_text("user 1")
    assert cli("forget", "--lake", lake, "--users", tmp_path / "users.txt").code == 0
    assert "secret" not in read_outputs(lake)
    assert "red couch" in (lake / "report.html").read_text()


@pytest.mark.slow
def test_result_is_discarded_if_forget_ran_meanwhile(cli, lake, tmp_path, monkeypatch):
    def forget_user(*_):
        (tmp_path / "users.txt").write_text("user 1")
        assert cli("forget", "--lake", lake, "--users", tmp_path / "users.txt").code == 0
        return []

    monkeypatch.setattr(insights_step, "find_regressions", forget_user)
    assert cli("insights", "--lake", lake).code == 1
    assert not (lake / "insights.json").exists()


def test_lake_of_an_earlier_format_is_analysed_as_it_is(cli, format_1):
    lake = format_1 / "lake"
    result = cli("insights", "--lake", lake, "--json", "--set", "evaluation.min_query_users=5")
    assert json.loads(result.stdout)["frequent_query_count"] > 0
    assert Manifest.read(str(lake)).format_version == 1


@pytest.mark.slow
def test_lake_without_a_complete_day_has_an_empty_result(cli, tmp_path):
    log = write_csv(tmp_path / "log.csv", [("u", get_time(0), "sofa")])
    cli("label", log, "--lake", tmp_path / "lake", "--through", date(2026, 1, 1), *ALWAYS)
    assert "no query was typed by 20 users" in cli("insights", "--lake", tmp_path / "lake").stdout
    result = cli("insights", "--lake", tmp_path / "lake", "--synonyms=csv")
    assert result.stdout == "query,rewrite,kind,users,searches,satisfied\n"


def test_two_output_formats_exit_2(cli_without_spark, tmp_path):
    assert cli_without_spark("insights", "--lake", tmp_path, "--json", "--quiet").code == 2
