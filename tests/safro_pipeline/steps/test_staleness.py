"""The staleness monitor, and the refit of a canary. test_closed_loop.py has a simulated shift."""

import shutil
from datetime import date, timedelta

import pytest

from etl.tables.lake import Lake
from safro import Ranker
from safro.bundle import Bundle
from safro.statistics.intervals import Interval
from safro_pipeline.run_record import RunRegistry
from safro_pipeline.settings import validate_settings
from safro_pipeline.steps.staleness import describe_staleness, find_first_recent_day
from tests.support.copied_runs import copy_run
from training.evaluation.records import RecentScore

LAST_DAY = date(2026, 3, 31)


@pytest.fixture
def lake(trained_lake, tmp_path):
    lake = shutil.copytree(trained_lake, tmp_path / "lake")
    (lake / "promotion.json").unlink()
    return lake


def copy_older_run(lake, run_id, **evaluation):
    """Copy the lake's run, as if it had been trained a week ago."""
    copy_run(lake, lake, run_id, **evaluation)
    run = RunRegistry(lake).get_trained_run(run_id)
    run.manifest = run.manifest.with_changes(through=run.through - timedelta(days=7))
    RunRegistry(lake).save_run(run)


@pytest.mark.parametrize(
    ("daily_searches", "day_count", "expected_days"),
    [(10**6, 7, 7), (1000, 7, 20), (500, 7, None), (10**6, 0, None), (500, 45, 45)],
)
def test_recent_days_grow_until_they_have_enough_searches(daily_searches, day_count, expected_days):
    counts = {LAST_DAY - timedelta(days=age): daily_searches for age in range(60)}
    expected = expected_days and LAST_DAY - timedelta(days=expected_days - 1)
    assert find_first_recent_day(counts, day_count) == expected


@pytest.mark.parametrize(
    ("expected_gain", "gain", "click_change", "settings", "is_stale"),
    [
        (0.02, 0.011, -0.025, {}, False),
        (0.02, 0.009, 0, {}, True),
        (0.004, 0.001, 0, {}, False),
        (0.004, -0.002, 0, {}, True),
        (0.02, 0.02, -0.035, {}, True),
        (0.02, 0.02, -0.035, {"guardrails": {"limits": {"click": 0.05}}}, False),
        (0.02, 0.02, -0.035, {"feedback": {"click": {"direction": "decrease"}}}, False),
        (0.02, 0.02, 0.035, {"feedback": {"click": {"direction": "decrease"}}}, True),
    ],
)
def test_model_is_stale_without_half_its_gain_or_past_a_limit(
    trained_lake, expected_gain, gain, click_change, settings, is_stale
):
    run = RunRegistry(trained_lake).get_trained_run("first")
    run.evaluation.predicted_gain, run.evaluation.incumbent_gain = expected_gain, 0
    score = RecentScore(gain=gain, changes={"click": Interval.from_margin(click_change, 0.01)})
    assert bool(describe_staleness(run, score, validate_settings(settings))) == is_stale


def test_stale_model_is_withdrawn_until_a_person_promotes_it_again(cli, lake):
    registry = RunRegistry(lake)
    copy_older_run(lake, "suitable")
    copy_older_run(lake, "stale", predicted_gain=0.5)
    for arguments in (["stale"], ["suitable", "--canary"]):
        assert cli("promote", *arguments, "--lake", lake).code == 0
    result = cli("rollout", "--lake", lake)
    assert "withdrew the stale model stale" in result.stdout
    assert "Alert:" in result.stderr
    assert Ranker.load(lake).model == "production"

    assert cli("train", "--step=examples", "--run-id=next", "--lake", lake).code == 0
    recent, whole = registry.find_run("next").data, registry.find_run("first").data
    assert recent.first_day == Lake(lake).read_manifest().through - timedelta(days=7)
    assert recent.searches["train"] < whole.searches["train"]

    for run_id in ("suitable", "stale"):
        assert cli("promote", run_id, "--lake", lake).code == 0
        assert cli("rollout", "--lake", lake).stdout.startswith("unchanged")
    assert registry.read_promotion_state().change_day is None


@pytest.mark.slow
@pytest.mark.parametrize("is_served", [False, True])
def test_only_an_unserved_canary_candidate_is_refitted(cli, lake, is_served):
    registry = RunRegistry(lake)
    copy_run(lake, lake, "next", verdict="inconclusive", promotable=False, canary_eligible=True)
    registry.save_run(registry.get_trained_run("next").model_copy(update={"refit": None}))
    if is_served:
        assert cli("promote", "next", "--lake", lake).code == 0
    assert cli("train", "--step=evaluate", "--run-id=next", "--lake", lake).code == 0
    run = registry.get_trained_run("next")
    assert (run.refit is None) == is_served
    if run.refit:
        stored = Bundle.read(registry.get_bundle_path("next")).manifest.sha256
        assert stored == run.refit.sha256 != run.policy.sha256
        assert cli("train", "--like=next", "--lake", lake).code == 0
