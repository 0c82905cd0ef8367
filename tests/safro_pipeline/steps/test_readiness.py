"""Readiness in the dry run and in the report."""

import pytest

from etl.jobs.examples.readiness import assess_readiness
from safro.fusion_settings import FusionSettings
from safro.lake.manifest import Manifest
from safro_pipeline.report.readiness import build_readiness_section
from tests.support.candidates import FUSION, build_events, simulate_events
from tests.support.logs import write_csv

LINEAR = FusionSettings(objectives=FUSION.objectives, transforms={"quality": "linear"})


def test_dry_run_names_the_column_the_count_and_the_setting(cli_without_spark, tmp_path):
    header = ("user_id", "ts", "query", "item_id", "position", "score_click", "score_margin")
    rows = [
        (f"u{user}", "2026-03-01 10:00:00", "desk", f"i{rank}", rank, 0.5, 2.5 - 2 * rank)
        for user in range(7)
        for rank in (1, 2, 3)
    ]
    arguments = (
        "label",
        write_csv(tmp_path / "log.csv", rows, header),
        "--lake",
        tmp_path / "lake",
    )
    result = cli_without_spark(*arguments, "--dry-run")
    assert result.code == 0
    assert all(text in result.stdout for text in ("0 of 7", "score_margin has 14"))
    assert "fusion.transforms.margin=linear" in result.stdout
    result = cli_without_spark(*arguments, "--dry-run", "--set", "fusion.transforms.margin=linear")
    assert "7 of 7" in result.stdout
    assert not (tmp_path / "lake").exists()


@pytest.mark.parametrize(
    ("configured", "factor", "tone"),
    [(LINEAR, 1, "good"), (FUSION, 1, "unsure"), (FUSION, -5, "bad")],
)
def test_report_grades_readiness(configured, factor, tone):
    events = simulate_events(LINEAR, (0.6, 0.4))
    for event in events:
        event["scores"]["quality"] = [score * factor for score in event["scores"]["quality"]]
    orders = {len(configured.objectives): configured.objectives}
    readiness = assess_readiness(build_events(events), configured, False, orders)
    section = build_readiness_section(Manifest(readiness=readiness))
    assert [finding.tone for finding in section.findings] == [tone]


def test_report_has_no_readiness_section_for_a_query_log():
    assert build_readiness_section(Manifest()) is None


def test_first_log_names_the_objectives_among_its_scores(cli_without_spark, tmp_path):
    fusion = ('objectives=["relevance","click"]', "production_weights=[0.7,0.3]")
    options = [f"--set=fusion.{assignment}" for assignment in fusion]
    log = tmp_path / "log"
    assert cli_without_spark("simulate", log, "--users=30", "--days=1", *options).code == 0
    result = cli_without_spark("label", log, "--lake", tmp_path / "lake", "--dry-run")
    assert "objectives with scores: click, long_play, watch_time, relevance" in result.stdout
    assert "Replay rate: 100.0%" in result.stdout
