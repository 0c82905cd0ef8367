"""The comparison of arms, on sums that are built in memory."""

from datetime import date

import numpy as np
import pyarrow as pa
import pytest
import tea_tasting
from scipy.stats import ttest_ind

from safro.statistics.metrics import LABEL_METRICS, RatioMetric
from safro.statistics.sums import ArmSums
from safro_pipeline.analysis.experiment.verdict import Trend, decide_experiment_verdict
from safro_pipeline.analysis.sequential.effects import estimate_effects
from tests.support.assessments import create_assessment

PER_USER = RatioMetric("per_user", "", "value", "assigned")
PER_SEARCH = RatioMetric("per_search", "", "value", "searches")
HEAVY_TAILED = PER_USER._replace(is_heavy_tailed=True)


def create_arm(current, prior=None):
    """Return the sums of columns [days, users], with one user per bucket."""
    assigned = np.ones_like(current["value"], float)
    current = {"assigned": assigned, **{k: v.astype(float) for k, v in current.items()}}
    prior = prior or dict.fromkeys(current, 0)
    return ArmSums(current, {"assigned": assigned} | {k: v * assigned for k, v in prior.items()})


def pad_users(arm, user_count):
    def pad_columns(columns):
        return {k: np.pad(v, ((0, 0), (0, user_count - v.shape[1]))) for k, v in columns.items()}

    return ArmSums(pad_columns(arm.current), pad_columns(arm.prior))


def draw_users(rng, user_count, day_count, factor=1.0):
    """Return the columns of the test and the totals of a pre-period, correlated by user."""
    activity, rate = rng.gamma(2, 1, user_count), rng.beta(2, 4, user_count)
    searches = 1 + rng.poisson(activity, (day_count, user_count))
    prior_searches = 1 + rng.poisson(10 * activity)
    return (
        {"searches": searches, "value": rng.binomial(searches, factor * rate)},
        {"searches": prior_searches, "value": rng.binomial(prior_searches, rate)},
    )


@pytest.mark.parametrize("uses_cuped", [False, True])
@pytest.mark.parametrize("metric", [PER_USER, PER_SEARCH], ids=lambda metric: metric.name)
def test_fixed_horizon_interval_matches_tea_tasting(metric, uses_cuped):
    rng = np.random.default_rng(0)
    draws = [draw_users(rng, 2000, 1), draw_users(rng, 2000, 1, factor=0.9)]
    control, treatment = (create_arm(now, prior if uses_cuped else None) for now, prior in draws)
    (actual,) = estimate_effects(metric, treatment, control)

    columns = {"variant": np.repeat([0, 1], 2000), "assigned": np.ones(4000)}
    for name in ("value", "searches"):
        columns[name] = np.concatenate([now[name][0] for now, _ in draws])
        columns[f"prior_{name}"] = np.concatenate([prior[name] for _, prior in draws])
    covariates = ("prior_value", "prior_searches") if uses_cuped else (None, None)
    reference = tea_tasting.RatioOfMeans("value", "searches", *covariates)
    if metric == PER_USER:
        reference = tea_tasting.Mean("value", covariates[0])
    expected = tea_tasting.Experiment(metric=reference).analyze(pa.table(columns))["metric"]

    # The slope is pooled within arms here and across them there, so CUPED agrees approximately.
    width = expected.effect_size_ci_upper - expected.effect_size_ci_lower
    interval = actual.fixed_horizon
    assert (interval.value, interval.low, interval.high) == pytest.approx(
        (expected.effect_size, expected.effect_size_ci_lower, expected.effect_size_ci_upper),
        abs=width * (5e-3 if uses_cuped else 1e-6),
    )


def test_cuped_narrows_the_interval():
    rng = np.random.default_rng(0)
    draws = [draw_users(rng, 500, 10) for _ in range(2)]
    plain = estimate_effects(PER_USER, *(create_arm(now) for now, _ in draws))[-1]
    adjusted = estimate_effects(PER_USER, *(create_arm(*draw) for draw in draws))[-1]
    assert (adjusted.control, adjusted.treatment) == (plain.control, plain.treatment)
    widths = [effect.difference.high - effect.difference.low for effect in (adjusted, plain)]
    assert widths[0] < 0.7 * widths[1]


def test_confidence_sequence_bounds_error_rate_under_daily_looks():
    rng, alarms = np.random.default_rng(0), []
    for _ in range(200):
        arms = (create_arm({"value": rng.poisson(1, (40, 60))}) for _ in range(2))
        effects = estimate_effects(PER_USER, *arms)
        alarms.append(
            [[e.difference.excludes_zero, e.fixed_horizon.excludes_zero] for e in effects]
        )
    sequential_rate, fixed_horizon_rate = np.any(alarms, axis=1).mean(axis=0)
    assert sequential_rate <= 0.05
    assert fixed_horizon_rate > 0.2


@pytest.mark.parametrize("metric", [PER_USER, HEAVY_TAILED])
def test_small_arm_with_heavy_tails_raises_few_false_alarms(metric):
    rng, p_values, alarms = np.random.default_rng(0), [], []
    for _ in range(200):
        small, large = (rng.lognormal(0, 2, (1, user_count)) for user_count in (50, 1000))
        arms = pad_users(create_arm({"value": small}), 1000), create_arm({"value": large})
        alarms.append(estimate_effects(metric, *arms)[0].fixed_horizon.high < 0)
        p_values.append(ttest_ind(small[0], large[0], equal_var=False, alternative="less").pvalue)
    assert np.mean(alarms) <= 0.025
    assert np.mean(np.array(p_values) < 0.025) > 0.1  # Welch's test fails here


def test_ramp_is_not_confounded_with_the_calendar():
    """Both arms triple on the day on which the treatment's share rises."""

    def create_ramped_arm(user_counts):
        assigned = (np.arange(100) < np.array(user_counts)[:, None]).astype(float)
        columns = {"assigned": assigned, "value": assigned * np.array([[1], [3]])}
        return ArmSums(columns, {"assigned": assigned, "value": 0 * assigned})

    arms = create_ramped_arm([20, 60]), create_ramped_arm([100, 60])
    assert estimate_effects(PER_USER, *arms, [0, 1])[-1].difference.value == pytest.approx(0)
    assert estimate_effects(PER_USER, *arms, [0])[-1].difference.value > 0.5


def test_look_ignores_later_days():
    rng = np.random.default_rng(0)
    arms = [create_arm(*draw_users(rng, 100, 9)) for _ in range(2)]
    truncated = estimate_effects(PER_SEARCH, *(arm.select_days(slice(5)) for arm in arms), [0, 3])
    assert estimate_effects(PER_SEARCH, *arms, [0, 3, 7])[:5] == truncated


def test_arm_of_few_users_has_no_effect():
    small, large = (create_arm({"value": np.arange(n)[None]}) for n in (19, 100))
    assert estimate_effects(PER_USER, pad_users(small, 100), large) == [None]


@pytest.mark.parametrize(
    ("primary", "changes", "guardrail", "expected"),
    [
        ("active_days", {"active_days": 0.1}, "passed", "better"),
        ("active_days", {"active_days": 0.1}, "unproved", "better"),
        ("active_days", {"active_days": 0.1}, "suspect", "inconclusive"),
        ("active_days", {"active_days": 0.1}, "violated", "worse"),
        ("active_days", {"retention": 0.1}, "passed", "inconclusive"),
        ("retention", {"retention": 0.1, "active_days": -0.1}, "passed", "worse"),
        ("reformulation", {"reformulation": -0.1}, "passed", "better"),
        ("reformulation", {"reformulation": 0.1}, "passed", "worse"),
    ],
)
def test_experiment_verdict(primary, changes, guardrail, expected):
    assessment = create_assessment(date(2026, 1, 1), guardrail, **changes)
    metric = next(metric for metric in LABEL_METRICS if metric.name == primary)
    verdict, _ = decide_experiment_verdict("new", assessment, metric, Trend(0, None, None))
    assert verdict == expected
