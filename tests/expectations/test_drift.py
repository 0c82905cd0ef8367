import random

import pytest

from etl.jobs.metrics.daily_metrics import DailyMetric, compute_daily_metrics
from etl.jobs.metrics.day_totals import DayTotals
from expectations.data_docs import write_data_docs
from expectations.drift import build_drift_suite, compute_usual_range, find_drifted_scores
from expectations.gate import QualityGate
from expectations.settings import QualitySettings
from safro.lake.feedback_records import FeedbackDay
from safro.lake.manifest import DayStats, Manifest
from tests.support.logs import get_day

USER_COUNT = 2000
DAYS = [get_day(number) for number in range(8)]
ORIGINAL, RESCALED, MISSING = [100, 100, 200], [100, 400, 2500], [0, 0, 0]  # moments of a score
USUAL = DayStats(
    users=USER_COUNT, searches=USER_COUNT, reformulated=400, labelled=USER_COUNT, retained=1000
)


def find_drifted(metrics, is_thin=False, model_change_days=()):
    gate = QualityGate()
    gate.run_suite(*build_drift_suite(metrics, is_thin, QualitySettings(), model_change_days))
    return {result.name.removesuffix("_is_usual") for result in gate.results if not result.success}


def build_manifest(newest, **fields):
    days = dict.fromkeys(DAYS, USUAL) | {DAYS[-1]: newest}
    event_days = dict.fromkeys(DAYS, USER_COUNT)
    return Manifest(through=DAYS[-1], days=days, event_days=event_days, **fields)


def test_each_count_metric_drifts_on_the_day_that_it_moves():
    newest = DayStats(users=6000, searches=6000, reformulated=3000, labelled=2000, retained=9)
    totals = dict.fromkeys(DAYS, DayTotals(rejected_rows=1))
    totals[DAYS[-1]] = DayTotals(rejected_rows=2000)
    feedback_days = dict.fromkeys(map(str, DAYS), FeedbackDay(rows=100, matched_rows=100))
    feedback_days[str(DAYS[-1])] = FeedbackDay(rows=100)
    manifest = build_manifest(newest, feedback_days=feedback_days)
    metrics = list(compute_daily_metrics(manifest, totals))
    unexplained = {"users", "searches", "reject_share", "feedback_match_rate"}
    assert find_drifted(metrics) == unexplained | {"reformulation_rate", "retention_rate"}
    assert not find_drifted([metric for metric in metrics if metric.day < DAYS[-1]])
    assert find_drifted(metrics, model_change_days=[DAYS[-1]]) == unexplained


def check_score(daily_moments, unused_scores=(), **fields):
    """Return the drifted scores with their days, and whether the check fails."""
    totals = {
        day: DayTotals(score_moments={"click": moments})
        for day, moments in zip(DAYS, daily_moments, strict=True)
    }
    manifest = build_manifest(USUAL, objectives=("click",), **fields)
    metrics, gate = list(compute_daily_metrics(manifest, totals, unused_scores)), QualityGate()
    gate.run_suite(*build_drift_suite(metrics, False, QualitySettings()))
    return find_drifted_scores(metrics, gate.results), bool(gate.list_failures())


@pytest.mark.parametrize("moments", [RESCALED, MISSING], ids=["rescaled", "missing"])
def test_changed_score_drifts(moments):
    assert check_score([ORIGINAL] * 7 + [moments]) == ({"click": DAYS[7]}, True)


def test_drift_is_dated_from_the_first_day_of_the_newest_scale():
    assert check_score([ORIGINAL] * 6 + [RESCALED] * 2) == ({"click": DAYS[6]}, True)
    rescaled_twice = [ORIGINAL] * 6 + [[100, 800, 9000], RESCALED]
    assert check_score(rescaled_twice) == ({"click": DAYS[7]}, True)


@pytest.mark.parametrize("day_count", [1, 2, 4])
def test_new_score_does_not_drift(day_count):
    assert check_score([MISSING] * (8 - day_count) + [ORIGINAL] * day_count) == ({}, False)


def test_unused_score_may_disappear_and_only_warns_of_a_rescaling():
    assert check_score([ORIGINAL] * 7 + [MISSING], ["click"]) == ({}, False)
    assert check_score([ORIGINAL] * 7 + [RESCALED], ["click"]) == ({"click": DAYS[7]}, False)


def test_accepted_rescaling_restarts_the_history_of_its_score():
    assert check_score([ORIGINAL] * 7 + [RESCALED], rescalings={"click": DAYS[7]}) == ({}, False)
    reverted = [ORIGINAL] * 4 + [RESCALED] * 3 + [ORIGINAL]
    assert check_score(reverted) == ({}, False)
    assert check_score(reverted, rescalings={"click": DAYS[3]}) == ({"click": DAYS[7]}, True)


def test_data_docs_show_the_newest_value_and_its_range(tmp_path):
    metrics = [DailyMetric("reformulation_rate", day, 0.2, 0.01) for day in DAYS[:-1]]
    metrics.append(DailyMetric("reformulation_rate", DAYS[-1], 0.375, 0.01))
    gate = QualityGate()
    gate.run_suite(*build_drift_suite(metrics, False, QualitySettings()))
    write_data_docs(gate.validations, str(tmp_path))
    page = (tmp_path / "newest_day.html").read_text()
    assert f"The value of {DAYS[-1]} must be from 0.15 to 0.25." in page
    assert "0.375" in page


def test_thin_day_fails_with_no_history():
    assert find_drifted([], is_thin=True) == {"is_not_thin"}


@pytest.mark.parametrize("seed", range(5))
def test_noise_and_weekends_are_not_drift(seed):
    rng = random.Random(seed)
    volumes = [rng.gauss(1000, 30) * (0.6 if get_day(n).weekday() > 4 else 1) for n in range(60)]
    metrics = [DailyMetric("users", get_day(n), volume, 30) for n, volume in enumerate(volumes)]
    for n in range(8, 60):
        low, high = compute_usual_range(metrics[max(0, n - 28) : n], metrics[n], QualitySettings())
        assert 0 < low < metrics[n].value < high < 2000
