"""The report, as a browser shows it."""

import shutil
from datetime import date, datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from selenium import webdriver
from selenium.webdriver.common.by import By

from etl.jobs.metrics.daily_metrics import DailyMetric
from etl.tables.lake import Lake
from expectations.drift import build_drift_suite
from expectations.gate import QualityGate
from expectations.results import ValidationRecord, write_validation
from expectations.settings import QualitySettings
from safro.lake import storage
from safro.lake.manifest import DayStats, Manifest
from safro.lake.promotion_state import PromotionState
from safro_cli.main import main
from safro_pipeline.rollout.evidence import find_evidence, save_evidence
from safro_pipeline.run_record import RunRegistry
from tests.support.assessments import create_assessment
from training.evaluation.records import Evaluation

MARKUP = "</td><script>document.title = 'ran'</script><img src=x> {{ 6 * 7 }} `a` $x^$ 红烧肉"
THROUGH = date(2026, 3, 10)
TYPICAL_DAY = DayStats(
    users=50, searches=110, automated=10, reformulated=25, labelled=100, retained=40
)


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    if driver is None:
        pytest.skip("install Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in ("--headless=new", "--no-sandbox", "--disable-background-networking"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.fixture
def show_report(browser):
    """Open a lake's report, assert that it loads nothing remote, and return its text."""

    def open_report(lake):
        result = CliRunner().invoke(main, ["report", "--lake", str(lake)], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        browser.get(f"file://{result.stdout.strip()}")
        assert browser.get_log("browser") == []  # where a blocked request would show
        assert browser.execute_script("return [...document.images].every(i => i.naturalWidth)")
        return browser.find_element(By.TAG_NAME, "body").text

    return open_report


@pytest.fixture
def lake(format_1):
    """The JSON files of a trained lake, which are all that the report may need."""
    for table in Manifest.read(str(format_1 / "lake")).tables:
        shutil.rmtree(format_1 / "lake" / table)
    return format_1 / "lake"


def rewrite_evaluation(lake, **changes):
    registry = RunRegistry(lake)
    run = registry.find_newest_evaluated_run()
    evaluation = Evaluation.model_validate(run.evaluation.model_dump() | changes)
    registry.save_run(run.model_copy(update={"evaluation": evaluation}))


def create_guardrail(status, change):
    interval = {"value": change, "low": change - 0.03, "high": change + 0.03}
    bounds = {"predicted_change": change, "change": interval, "lower_bound": change - 0.025}
    return {"status": status, "limit": 0.02, "max_risk": 0.1, **bounds}


def get_texts(browser, selector):
    return [element.text for element in browser.find_elements(By.CSS_SELECTOR, selector)]


def test_report_of_trained_lake_starts_with_metric_changes(show_report, browser, trained_lake):
    show_report(trained_lake)
    evaluation = RunRegistry(trained_lake).find_newest_evaluated_run().evaluation
    assert get_texts(browser, "header td:first-child") == ["satisfaction", *evaluation.guardrails]
    assert get_texts(browser, "header.good")
    assert {"Training", "Challenger against incumbent", "Weights"} < set(get_texts(browser, "h2"))
    assert "Predicted gain against the guardrail limit" in get_texts(browser, "figcaption")


@pytest.mark.parametrize(
    ("status", "change", "tone"),
    [
        ("passed", 0.01, "good"),
        ("unproved", -0.01, "unsure"),
        ("exceeded", -0.04, "bad"),
        ("broken", -0.28, "bad"),
    ],
)
def test_headline_is_green_only_if_guardrails_pass(
    show_report, browser, lake, status, change, tone
):
    RunRegistry(lake).save_promotion_state(PromotionState())
    guardrails = {"revenue": create_guardrail(status, change)}
    rewrite_evaluation(lake, verdict="better", promotable=status == "passed", guardrails=guardrails)
    show_report(lake)
    assert browser.find_element(By.TAG_NAME, "header").get_attribute("class") == tone
    expected = f"{change:+.1%} ({change - 0.03:+.1%} to {change + 0.03:+.1%}) -2.0%"
    assert expected in get_texts(browser, "header tbody tr")[1]


def test_run_without_measured_guardrails_is_not_green(show_report, browser, lake):
    rewrite_evaluation(lake, verdict="better", promotable=True)
    show_report(lake)
    assert get_texts(browser, "header.unsure")


def test_model_that_was_rolled_back_is_red(show_report, browser, lake):
    run_id = RunRegistry(lake).find_newest_evaluated_run().run_id
    changes = [{"how": "evaluation", "run_id": run_id}, {"how": "rollback", "run_id": None}]
    RunRegistry(lake).save_promotion_state(PromotionState(held=True, changes=changes))
    show_report(lake)
    assert get_texts(browser, "header.bad h1") == [f"Run {run_id} was served and then withdrawn."]
    assert "safro rollback --lift" in get_texts(browser, "#next-step")[0]


def test_report_leads_with_the_online_evidence_of_a_canary(show_report, browser, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "fixtures" / "format_2.tar.xz", tmp_path)
    lake = Lake(tmp_path / "lake")
    assert "3 and 43 users, too few for an estimate" in show_report(lake.location)
    assert get_texts(browser, "h1") == ["Run second is being tested on 10% of users."]
    assert get_texts(browser, "header caption") == ["Change per search"]

    salt = lake.registry.read_promotion_state().allocation.find_arm("canary").salt
    assessments = [create_assessment(THROUGH, satisfaction=0.1)]
    save_evidence(lake, find_evidence(lake, salt).model_copy(update={"assessments": assessments}))
    show_report(lake.location)
    (caption,) = get_texts(browser, "header caption")
    assert caption.startswith("Canary test of second against first")
    rows = get_texts(browser, "header tbody tr")
    assert rows[0] == "Satisfaction per search +10.0% (+5.0% to +15.0%)"
    assert rows[-1].endswith("-2.0% -10.0% passed")


def test_report_names_a_drifted_metric_and_the_next_step(show_report, browser, tmp_path):
    Manifest(through=THROUGH, days={THROUGH: DayStats(searches=20)}).write(str(tmp_path))
    metrics = [
        DailyMetric("reject_share", THROUGH - timedelta(days=age), 0.5 * (not age), 0.001)
        for age in range(10)
    ]
    gate = QualityGate()
    gate.run_suite(*build_drift_suite(metrics, False, QualitySettings()))
    record = ValidationRecord(
        at=datetime.now(), through=THROUGH, success=False, results=gate.results
    )
    write_validation(str(tmp_path), "check", record)
    text = show_report(tmp_path)
    (finding,) = get_texts(browser, "#summary .bad")
    assert finding.startswith("reject_share has drifted: observed 0.5")
    assert "safro export rejects" in finding
    # One day of 20 searches supports no chart and no rate.
    assert get_texts(browser, "figcaption") == []
    assert "20 0 0 n/a n/a n/a n/a" in text


def test_report_omits_the_queries_of_a_run_that_saw_a_forgotten_user(show_report, lake):
    side = {"weights": [0.25] * 4, "items": ["a"]}
    rewrite_evaluation(
        lake, rankings=[{"query": "rare now", "challenger": side, "incumbent": side}]
    )
    assert "rare now" in show_report(lake)
    version = RunRegistry(lake).find_newest_evaluated_run().examples_version
    Manifest.read(str(lake)).with_changes(expired={version: "forgotten"}).write(str(lake))
    assert "“" not in show_report(lake)


def test_report_omits_estimate_without_propensities(show_report, lake):
    rewrite_evaluation(lake, verdict="unverifiable", gain=None, test=None, overlap={}, estimates={})
    assert "Doubly robust" not in show_report(lake)


def test_report_escapes_query_markup(show_report, browser, lake):
    side = {"weights": [0.25] * 4, "items": [MARKUP, "b"]}
    segment = {"kind": "query", "name": MARKUP, "searches": 9, "weights": [0.25] * 4, "gains": {}}
    ranking = {"query": MARKUP, "challenger": side, "incumbent": side}
    rewrite_evaluation(lake, segments=[segment], rankings=[ranking])
    assert show_report(lake).count(MARKUP) == 4
    assert browser.title == "SaFRO report"


def test_only_queries_that_many_users_typed_are_shown(show_report, trained_lake):
    users = (
        pd.read_parquet(trained_lake / "labels", partitioning=None)
        .groupby("query")
        .user_id.nunique()
    )
    text = show_report(trained_lake)
    shown = [query for query in users.index if f"“{query}”" in text]
    assert shown
    assert users[shown].min() >= 5


def test_report_has_no_overflow_at_mobile_width(show_report, browser, lake):
    browser.set_window_size(500, 900)
    show_report(lake)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_report_renders_lake_with_labels_only(show_report, browser, tmp_path):
    days = {THROUGH - timedelta(days=back): TYPICAL_DAY for back in (3, 1, 0)}
    Manifest(through=THROUGH, days=days).write(str(tmp_path))
    failure = {
        "table": "labels",
        "name": "searches like other days",
        "type": "expect_column_sum_to_be_between",
        "success": False,
        "observed": 8,
        "least": 90,
        "most": None,
    }
    result = {"at": "2026-03-11T03:00:00Z", "through": "2026-03-10", "success": False}
    storage.write_json(str(tmp_path / "quality/check.json"), result | {"results": [failure]})
    text = show_report(tmp_path)
    assert get_texts(browser, "h1") == ["330 searches are labelled."]
    (finding,) = get_texts(browser, "#summary .bad")
    assert "searches like other days: observed 8" in finding
    assert finding.endswith("run safro check again.")
    assert "searches like other days observed 8, expected at least 90" in text
    assert "2026-03-08" in text  # the thin day
    assert "330 30 300 0.000 0.400 0.250 0.000" in text


def test_report_renders_lake_without_complete_day(show_report, tmp_path):
    Manifest(through=THROUGH).write(str(tmp_path))
    assert "No day is complete yet" in show_report(tmp_path)


def test_report_exits_2_for_missing_lake(tmp_path):
    result = CliRunner().invoke(main, ["report", "--lake", str(tmp_path)])
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
