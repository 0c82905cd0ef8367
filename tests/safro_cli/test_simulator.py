import numpy as np
import pandas as pd
import pytest

from safro_cli.simulator.serving import create_fixed_policy
from safro_cli.simulator.sessions import simulate_sessions
from safro_cli.simulator.shop import Shop
from safro_cli.simulator.truth import Yardstick, closed_loop
from safro_cli.simulator.world import World


def simulate_log(cli_without_spark, directory, *options):
    assert cli_without_spark("simulate", directory, "--users", 200, "--days", 4, *options).code == 0
    return pd.read_parquet(directory)


def get_results(log):
    return pd.DataFrame(np.concatenate(log.results.to_list()).tolist())


def test_log_is_deterministic_for_seed(cli_without_spark, tmp_path):
    def read_files(name, seed):
        simulate_log(cli_without_spark, tmp_path / name, "--seed", seed)
        return [path.read_bytes() for path in sorted((tmp_path / name).iterdir())]

    assert read_files("a", 1) == read_files("b", 1) != read_files("c", 2)


def test_log_has_both_languages_true_propensities_and_position_bias(cli_without_spark, tmp_path):
    log = simulate_log(cli_without_spark, tmp_path)
    assert log.search_id.is_unique
    assert 0.2 < log["query"].map(str.isascii).mean() < 0.8
    assert sorted(set(log.propensity)) == pytest.approx([0.2 / 84, 0.8 + 0.2 / 84])
    assert (log.propensity < 0.5).mean() == pytest.approx(0.2, abs=0.04)
    results = get_results(log)
    assert (results.click.isna() == results.position.isna()).all()
    clicks = results.groupby("position").click.mean()
    assert clicks[1] > 4 * clicks[10]


def test_shop_log_has_pinned_ads_and_a_product_of_powers(cli_without_spark, tmp_path):
    log = simulate_log(cli_without_spark, tmp_path, "--shop", "--explore", 0)
    results = get_results(log)
    assert set(results.position[results.score_bm25.isna()]) == {1, 4}
    assert (results.score_bm25 == 0).any()
    for page in log.results[:50]:
        shown = pd.DataFrame(page.tolist()).dropna(subset="position").sort_values("position")
        assert shown.position.tolist() == list(range(1, len(shown) + 1))
        scores = shown.filter(like="score_").dropna().to_numpy()
        product = (scores ** np.array(Shop.fusion.production_weights)).prod(axis=1)
        assert (np.diff(product) <= 1e-6).all()


def test_shop_takes_its_queries_from_wands(cli_without_spark, real_data, tmp_path):
    path = real_data / "wands" / "judgements.parquet"
    log = simulate_log(cli_without_spark, tmp_path, "--wands", path)
    assert log["query"].isin(pd.read_parquet(path, columns=["query"])["query"]).mean() > 0.6


def test_simulate_and_demo_refuse_a_directory_with_other_files(cli_without_spark, tmp_path):
    (tmp_path / "real.csv").touch()
    assert cli_without_spark("simulate", tmp_path).code == 2
    assert cli_without_spark("demo", "--lake", tmp_path).code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["real.csv"]


def test_simulate_serves_the_promoted_model(cli_without_spark, format_1, tmp_path):
    log = simulate_log(
        cli_without_spark, tmp_path / "log", "--serve", format_1 / "lake", "--explore", 0
    )
    assert log.weights.map(tuple).nunique() > 1
    assert (log.propensity == 1).all()


def test_click_weights_raise_clicks_and_lower_retention():
    for_clicks, for_relevance = (
        closed_loop(World(), create_fixed_policy(weights), users=1500, days=6, seed=0)
        for weights in ((0.7, 0.1, 0.1, 0.1), (0.1, 0.3, 0.2, 0.4))
    )
    assert for_clicks.clicks > for_relevance.clicks
    assert for_clicks.satisfaction < for_relevance.satisfaction
    assert for_clicks.retention < for_relevance.retention


@pytest.mark.parametrize("world", [World(), Shop()], ids=["video", "shop"])
@pytest.mark.parametrize("seed", range(3))
def test_guardrails_and_fixed_weights_both_limit_the_gain(world, seed):
    yardstick = Yardstick(world, 1000, seed)
    best_fixed = create_fixed_policy(yardstick.best_fixed, fusion=world.fusion)
    # Trained policies are held to 70% or more of the gain. That shows that they adapt to the
    # request only if no fixed vector reaches it.
    assert 0 < yardstick.share_of_gain(best_fixed) < 0.7
    assert min(yardstick.compute_guardrail_changes(best_fixed).values()) < -0.02
    assert yardstick.logging < yardstick.compute_reachable(0.02) < yardstick.reachable


@pytest.mark.parametrize("world", [World(), Shop()], ids=["video", "shop"])
def test_sampled_outcomes_match_their_expectation(world):
    serve = create_fixed_policy(fusion=world.fusion)
    residuals = []
    for round_ in simulate_sessions(world, serve, users=3000, days=2, seed=0):
        expected = world.compute_expected_feedback(round_.requests, round_.shown)
        feedback = [round_.feedback[name].sum(axis=1) - expected[name] for name in expected]
        residuals.append(np.column_stack([round_.satisfied - round_.satisfaction, *feedback]))
    residuals = np.concatenate(residuals)
    standard_errors = residuals.std(axis=0) / np.sqrt(len(residuals))
    assert (np.abs(residuals.mean(axis=0)) < 4 * standard_errors).all()
