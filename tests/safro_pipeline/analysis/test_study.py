import json
import shutil
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from etl.jobs.study.cohort import Cohort
from etl.jobs.study.settings import StudySettings
from etl.settings import LabelSettings
from safro.errors import InsufficientDataError
from safro.lake.manifest import DayStats, Manifest
from safro.statistics.intervals import Interval
from safro_pipeline.analysis.study.result import Contribution, Study
from safro_pipeline.analysis.study.study import decide_study_verdict
from tests.support.logs import read_table
from tests.support.search_logs import create_labelled_lake, generate_poisson_log, get_day

DAY_COUNT = 45
SWEEP = ("--set=study.alphas=[0,1]", "--set=study.quantiles=[0.3]", "--set=study.temperatures=[2]")


def run_study(cli, lake):
    result = cli("study", "--lake", lake, "--json", *SWEEP)
    assert result.code == 0, result.stderr
    return Study.model_validate(json.loads(result.stdout))


def generate_churn_log():
    """All users search in pairs at one rate. Only those who will leave reformulate.

    The second search of every pair has a click.
    """
    rng, user_count = np.random.default_rng(1), 600
    will_leave = np.arange(user_count) % 2 == 0
    last_day = np.where(will_leave, rng.integers(20, 30, user_count), DAY_COUNT)
    first = generate_poisson_log(0.5 * (np.arange(DAY_COUNT) < last_day[:, None]), rng)
    first = first.assign(item_id="a", position=1, click=0)
    second = first.assign(
        ts=first.ts + timedelta(seconds=20),
        query=np.where(will_leave[first.user_id.astype(int)], first["query"] + " again", "42"),
        click=1,
    )
    return pd.concat([first, second])


def build_contribution(gain, slope=1.0, margin=0.0004):
    return Contribution(
        gain=Interval(value=gain, low=gain - margin, high=gain + margin),
        slope=Interval(value=slope, low=slope, high=slope),
        ceiling=gain + margin,
    )


@pytest.fixture(scope="module")
def churn_lake(cli, tmp_path_factory):
    return create_labelled_lake(
        cli, tmp_path_factory.mktemp("churn"), generate_churn_log(), DAY_COUNT
    )


@pytest.fixture(scope="module")
def churn_study(cli, churn_lake):
    return run_study(cli, churn_lake)


@pytest.mark.parametrize(
    ("prior_gain", "all_gain", "slope", "expected"),
    [
        (0.01, 0.01, 1, "predicts"),
        (0.01, 0.0, 1, "predicts_via_activity"),
        (0.01, 0.01, -1, "reversed"),
        (0.01, 0.0, -1, "reversed"),
        (0.0008, 0.0008, 1, "inconclusive"),
        (0.0, 0.0, 1, "no_gain"),
    ],
)
def test_decide_study_verdict(prior_gain, all_gain, slope, expected):
    contributions = build_contribution(prior_gain, slope), build_contribution(all_gain, slope)
    assert decide_study_verdict(*contributions, min_gain=0.001) == expected


def test_uncertain_gain_stays_inconclusive_after_second_test():
    uncertain = build_contribution(0.002, margin=0.003)
    assert decide_study_verdict(uncertain, build_contribution(0), 0.001) == "inconclusive"


def test_label_that_only_reflects_activity_has_no_gain(cli, tmp_path):
    rng = np.random.default_rng(0)
    log = generate_poisson_log(rng.lognormal(-0.5, 1, (4000, 1)).repeat(DAY_COUNT, axis=1), rng)
    study = run_study(cli, create_labelled_lake(cli, tmp_path, log, DAY_COUNT))
    assert study.explained["the label alone"] > 0.1  # a test with no controls would pass it
    assert study.verdict == "no_gain"
    assert abs(study.beyond_prior.gain.value) < 0.001
    assert study.behaviours == {}


def test_label_that_predicts_churn_is_detected(churn_study):
    assert churn_study.verdict == "predicts"
    assert churn_study.beyond_prior.gain.low > 0.1
    retained, lost = churn_study.groups.values()
    assert lost.reformulated.low > retained.reformulated.high
    assert sum(lost.gaps.values()) == pytest.approx(1)
    (strict,) = (variant for variant in churn_study.variants if variant.value is False)
    assert strict.change.high < -0.1


def test_behaviours_equal_a_group_by_over_the_labels(churn_lake, churn_study):
    labels = pd.DataFrame(read_table(churn_lake, "labels"))
    labels = labels[labels.day.between(churn_study.first_day, churn_study.last_day)]
    has_click = labels["query"].str.contains("again|42")
    switches = labels[~has_click & labels.quick_switch]
    group = churn_study.behaviours["no click, then a quick unrelated query"]
    assert group.searches == len(switches) > 0
    assert group.satisfaction.value == pytest.approx(switches.satisfaction.mean())
    clicked = [g.searches for name, g in churn_study.behaviours.items() if name[:7] == "a click"]
    assert sum(clicked) == has_click.sum()


@pytest.mark.parametrize(("setting", "value"), [("quantile", 0.3), ("temperature", 2)])
def test_sweep_equals_restated_labels(cli, churn_lake, churn_study, tmp_path, setting, value):
    lake = shutil.copytree(churn_lake, tmp_path / "lake")
    assert cli("label", "--lake", lake, "--restate", f"--set=labels.{setting}={value}").code == 0
    rows = pd.DataFrame(read_table(lake, "labels"))
    rows = rows[rows.day.between(churn_study.first_day, churn_study.last_day)]
    temperature = value if setting == "temperature" else 1
    gap_term = np.exp(-rows.gap_s / rows.baseline_s / temperature).fillna(0)
    criterion = rows.satisfaction.corr(gap_term) + rows.satisfaction.corr(rows.retained)
    (variant,) = (v for v in churn_study.variants if (v.setting, v.value) == (setting, value))
    assert variant.mean == pytest.approx(rows.satisfaction.mean())
    assert variant.correlation == pytest.approx(criterion)


def test_other_activity_counts_as_retention(cli, churn_lake, churn_study, tmp_path):
    lake = shutil.copytree(churn_lake, tmp_path / "lake")
    visits = pd.DataFrame({"user_id": generate_churn_log().user_id.unique(), "ts": get_day(30)})
    visits.to_csv(tmp_path / "visits.csv", index=False)
    assert cli("label", "--lake", lake, "--activity", tmp_path / "visits.csv").code == 0
    assert churn_study.groups["lost"].searches > 0
    assert run_study(cli, lake).groups["lost"].searches == 0


def test_thin_day_is_not_an_outcome_day():
    days = {get_day(n): DayStats(thin=n == 20) for n in range(DAY_COUNT)}
    manifest = Manifest(through=get_day(DAY_COUNT - 1), days=days)
    cohort = Cohort.from_manifest(manifest, LabelSettings(), StudySettings())
    counts = cohort.count_in_span(cohort.valid_days, cohort.valid_days[[12, 13]], "outcome")
    assert counts.tolist() == [20, 21]


def test_short_log_is_refused_with_the_missing_day_count():
    manifest = Manifest(through=get_day(19), days={get_day(n): DayStats() for n in range(20)})
    with pytest.raises(InsufficientDataError, match=r"29 .* 20\. .* 9 "):
        Cohort.from_manifest(manifest, LabelSettings(), StudySettings())


def test_five_users_are_refused(cli, tmp_path):
    log = generate_poisson_log(np.full((5, DAY_COUNT), 3), np.random.default_rng(0))
    assert cli("study", "--lake", create_labelled_lake(cli, tmp_path, log, DAY_COUNT)).code == 2
