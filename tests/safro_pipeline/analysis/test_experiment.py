"""`safro experiment` on one lake, against plain counts."""

import json
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from etl.schemas import LABELS
from etl.tables.data_files import read_data_files
from etl.tables.lake import Lake
from etl.tables.snapshot import LakeSnapshot
from safro_pipeline.analysis.experiment.sample_ratio import check_sample_ratio
from tests.support.search_logs import START, create_labelled_lake, generate_poisson_log, get_day

USERS, ABSENT, BEFORE, DURING = 600, 200, 10, 16
ASSIGNED = pd.DataFrame(
    {
        "user_id": [f"{user:05d}" for user in range(USERS + ABSENT)],
        "arm": ["control", "faster"] * ((USERS + ABSENT) // 2),
    }
)


@pytest.fixture(scope="module")
def log():
    """One arm searches 40% more often, and earns half as much per search."""
    rates = np.full((USERS, BEFORE + DURING), 2.0)
    rates[1::2, BEFORE:] *= 1.4
    searches = generate_poisson_log(rates, np.random.default_rng(0))
    searches["search_id"] = "s" + searches.index.astype(str)
    return searches.assign(
        item_id="a", position=1, score_revenue=0.5, score_watch_time=0.5, watch_time=2.0
    )


@pytest.fixture(scope="module")
def lake(cli, log, tmp_path_factory):
    """Revenue is in a table that names no user: reported twice in time, and once too late.

    Every search also has a parcel, which comes three days later in the treated arm.
    """
    directory = tmp_path_factory.mktemp("experiment")
    is_treated = (log.user_id.astype(int) % 2 == 1) & (log.ts >= START + timedelta(days=BEFORE))
    orders = log[["search_id", "item_id", "ts"]].assign(revenue=np.where(is_treated, 5.0, 10.0))
    reports = [
        orders.assign(ts=orders.ts + timedelta(hours=hours), revenue=orders.revenue * factor)
        for hours, factor in ((0, 0.5), (1, 1), (30, 100))
    ]
    delays = pd.to_timedelta(3 * is_treated, "D")
    reports.append(orders.drop(columns="revenue").assign(ts=orders.ts + delays, parcel=1))
    feedback = pd.concat(reports)
    feedback = feedback[feedback.ts < START + timedelta(days=BEFORE + DURING)]
    feedback.to_parquet(directory / "orders.parquet", coerce_timestamps="us", index=False)
    (directory / "safro.toml").write_text(
        'feedback.revenue = { aggregation = "max", window_days = 1 }\n'
        'feedback.parcel = { aggregation = "max" }\n'
    )
    options = "--feedback", directory / "orders.parquet", "--config", directory / "safro.toml"
    return create_labelled_lake(cli, directory, log, BEFORE + DURING, *options)


@pytest.fixture(scope="module")
def run_experiment(cli, lake):
    def run_command(assigned, *options):
        assigned.to_csv(arms := lake.parent / "arms.csv", index=False)
        return cli("experiment", arms, "--lake", lake, "--start", get_day(BEFORE), *options)

    return run_command


@pytest.fixture(scope="module")
def readout(run_experiment):
    """Revenue has no guardrail here."""
    result = run_experiment(ASSIGNED, "--json", "--set", "guardrails.limits.revenue=1")
    assert result.code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def faster(readout):
    (comparison,) = readout["comparisons"]
    return comparison


@pytest.fixture(scope="module")
def labels(lake):
    files = LakeSnapshot(str(lake), Lake(lake).read_manifest().tables).list_files(LABELS)
    rows = read_data_files(LABELS, files).to_pandas().merge(ASSIGNED)
    return rows[rows.day >= get_day(BEFORE)]


def test_satisfaction_keeps_the_baseline_of_the_start(faster, labels):
    first_day = labels[labels.day == get_day(BEFORE)]
    assert (first_day.baseline_source == "user").mean() > 0.9
    rolling = labels[labels.day >= get_day(BEFORE + DURING - 8)].groupby("arm").satisfaction.mean()
    frozen = faster["last_days"]["satisfaction"]
    assert frozen["treatment"] - frozen["control"] > rolling["faster"] - rolling["control"] + 0.003


def test_users_who_never_searched_are_counted(readout, faster, labels):
    control, user_days = labels[labels.arm == "control"], (USERS + ABSENT) / 2 * DURING
    expected = {
        "searches": len(control) / user_days,
        "active_days": len(control.drop_duplicates(["user_id", "day"])) / user_days,
        "watch_time": 2 * len(control) / user_days,
        "watch_time_per_search": 2,
    }
    actual = {name: faster["metrics"][name]["control"] for name in expected}
    assert actual == pytest.approx(expected, rel=1e-3)
    assert readout["users_found"] == {"control": USERS / 2, "faster": USERS / 2}
    assert (readout["primary_metric"], faster["verdict"]) == ("active_days", "better")


def test_late_feedback_counts_once_and_only_in_its_window(faster):
    revenue = faster["metrics"]["revenue_per_search"]
    assert (revenue["control"], revenue["treatment"]) == pytest.approx((10, 5), rel=1e-3)


def test_immature_days_do_not_count_for_an_objective(faster):
    parcels, rate = (faster["metrics"][f"parcel_{name}"] for name in ("per_search", "match_rate"))
    assert (parcels["control"], parcels["treatment"]) == pytest.approx((1, 1), rel=1e-3)
    assert (rate["control"], rate["treatment"]) == (1, 1)


def test_feedback_that_misses_in_one_arm_invalidates_the_readout(run_experiment):
    options = "--set", "feedback.parcel.window_days=1", "--set", "guardrails.limits.revenue=1"
    options += "--set", "feedback.parcel.direction=decrease"
    words = " ".join(run_experiment(ASSIGNED, *options).stdout.split())
    assert "cannot be compared: the match rate of parcel is 0.0%, and 100.0%" in words
    assert "+2.0% +10.0% passed revenue" in words
    assert "n/a n/a no guardrail" in words


def test_retention_and_its_curve_equal_a_plain_count(faster, labels):
    days = labels.dropna(subset="retained").drop_duplicates(["user_id", "day"])
    retained = days.retained.astype(float)
    daily = retained.groupby([days.day, days.arm]).mean().unstack()
    expected = retained[days.arm == "faster"].mean()
    assert faster["metrics"]["retention"]["treatment"] == pytest.approx(expected)
    assert {key: gap["value"] for key, gap in faster["retention_gap"].items()} == pytest.approx(
        {str(key): gap for key, gap in (daily.faster - daily.control).items()}
    )


def test_exposure_overlap_and_guardrail_in_one_readout(run_experiment, labels):
    exposure = START + timedelta(days=BEFORE + 4, hours=12)
    overlapping = ASSIGNED[:2].assign(arm=["faster", "control"])
    assigned = pd.concat([ASSIGNED, overlapping]).assign(exposed_at=exposure.isoformat())
    readout = json.loads(run_experiment(assigned, "--json", "--metric", "searches").stdout)
    (comparison,) = readout["comparisons"]
    counted = labels[(labels.ts >= exposure) & (labels.user_id > "00001")]
    user_days = ((USERS + ABSENT) / 2 - 1) * (DURING - 4)
    assert readout["users_in_several_arms"] == 2
    assert comparison["metrics"]["searches"]["control"] == pytest.approx(
        (counted.arm == "control").sum() / user_days
    )
    assert comparison["guardrails"]["revenue"]["status"] == "violated"
    assert (readout["primary_metric"], comparison["verdict"]) == ("searches", "worse")


def test_ramp_and_exposures_after_the_end(run_experiment):
    """The users who never search are exposed later than the others, and mostly to one arm."""
    numbers = ASSIGNED.user_id.astype(int)
    is_late = numbers >= USERS - 100
    assigned = ASSIGNED.assign(
        arm=np.where(np.where(is_late, numbers % 10 > 1, numbers % 10 < 2), "new", "control"),
        exposed_at=np.where(is_late, get_day(BEFORE + 2), get_day(BEFORE)),
    )
    afterwards = assigned.assign(arm="new", exposed_at=get_day(BEFORE + 9))
    options = "--end", get_day(BEFORE + 8), "--split", "control=460", "--split", "new=340"
    readout = json.loads(
        run_experiment(pd.concat([assigned, afterwards]), "--json", *options).stdout
    )
    assert list(readout["exposure_periods"].values()) == [
        {"control": 400, "new": 100},
        {"control": 60, "new": 240},
    ]
    assert (readout["users_in_several_arms"], sum(readout["users_found"].values())) == (0, USERS)
    assert readout["comparisons"][0]["verdict"] == "inconclusive"


def test_sample_ratio_mismatch_invalidates_the_readout(cli, lake, run_experiment):
    marked = ASSIGNED.replace("faster", "<i>new</i>")
    assert run_experiment(marked, "--split", "control=9", "--split", "<i>new</i>=1").code == 0
    stored = json.loads((lake / "experiment.json").read_text())
    assert stored["comparisons"][0]["verdict"] == "invalid"
    assert cli("report", "--lake", lake).code == 0
    assert "&lt;i&gt;new&lt;/i&gt;" in (page := (lake / "report.html").read_text())
    assert "<i>new" not in page


def test_intended_uneven_split_is_no_mismatch():
    ratio = check_sample_ratio({"a": 905, "b": 95}, {"a": 90, "b": 10}, 0.001)
    assert (ratio.p_value, ratio.mismatch) == (pytest.approx(0.598, abs=1e-3), False)


@pytest.mark.parametrize(
    ("assigned", "options", "cause"),
    [
        (pd.concat([ASSIGNED, ASSIGNED.assign(arm="faster")]), [], "max_overlap_share"),
        (pd.concat([ASSIGNED, ASSIGNED[:1].assign(arm="")]), [], "no_arm"),
        (ASSIGNED.assign(arm="control"), [], "2 to 20 arms"),
        (ASSIGNED.rename(columns={"arm": "group"}), [], "arm"),
        (ASSIGNED.assign(user_id="other" + ASSIGNED.user_id), [], "user ids"),
        (ASSIGNED, ["--control", "old"], "old"),
        (ASSIGNED, ["--metric", "profit"], "primary_metric"),
        (ASSIGNED, ["--split", "control=1"], "--split"),
        (ASSIGNED, ["--split", "control=nan"], "control=nan"),
        (ASSIGNED, ["--start", "2030-01-01"], "2030-01-01"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_2_and_names_its_cause(run_experiment, assigned, options, cause):
    result = run_experiment(assigned, *options)
    assert (result.code, result.stdout) == (2, "")
    assert cause in result.stderr
