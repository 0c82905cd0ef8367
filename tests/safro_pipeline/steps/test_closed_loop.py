"""Eight weekly runs of `safro run` on a simulated shop, against the shop's true metrics."""

from itertools import count

import pytest

from safro_cli.simulator.shop import Shop
from safro_pipeline.steps import runs
from tests.support.closed_loop import MAX_LOSS, run_closed_loop

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module", params=range(3), ids="seed-{}".format)
def weeks(request, cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("closed_loop")
    with pytest.MonkeyPatch.context() as monkeypatch:
        # Users are assigned by a hash of the run id, so fixed ids make the test repeatable.
        monkeypatch.setattr(runs, "create_run_id", map("run-{}".format, count()).__next__)
        weeks = run_closed_loop(cli, directory, Shop(5), 4000, 8, explore=0.1, seed=request.param)
    assert [week.exit_code for week in weeks] == [0] * 8
    return weeks


def test_served_traffic_stays_within_the_guardrails(weeks):
    # The bound is the limit itself. It needs no allowance: the changes are expectations on 40,000
    # paired searches, whose standard error is under a twentieth of the limit.
    changes = [week.guardrail_changes for week in weeks]
    assert min(min(by_metric.values()) for by_metric in changes) >= -MAX_LOSS, changes


def test_promoted_model_reaches_most_of_the_gain(weeks):
    summary = [(week.share_of_gain, week.status["last_change"]) for week in weeks]
    assert weeks[-1].share_of_gain >= 0.8, summary


def test_no_model_is_stale_in_a_steady_world(weeks):
    assert [week.day_count for week in weeks if "stale model" in week.stderr] == []


def test_loop_recovers_within_three_weeks_of_a_shift(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "create_run_id", map("run-{}".format, count()).__next__)
    weeks = run_closed_loop(cli, tmp_path, Shop(4, shift_day=28), 4000, 7, explore=0.1)
    assert min(weeks[-1].guardrail_changes.values()) >= -MAX_LOSS - 0.01
    assert weeks[-1].share_of_gain >= 0.7
