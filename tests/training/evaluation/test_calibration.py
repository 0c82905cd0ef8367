"""The whole gate against the simulator's truth. benchmarks/calibration.py measures its rates."""

import json

import pytest

from safro import Ranker
from safro_cli.simulator.log import write_log
from safro_cli.simulator.serving import create_fixed_policy, served_by
from safro_cli.simulator.truth import Yardstick
from safro_cli.simulator.world import PRODUCTION_WEIGHTS, World
from safro_pipeline.run_record import RunRegistry
from tests.support.confounded_log import simulate_confounded_sessions


def test_guardrail_intervals_of_trained_policy_cover_truth(trained_lake):
    guardrails = RunRegistry(trained_lake).find_run("first").evaluation.guardrails
    serve = served_by(Ranker.load(trained_lake, "first"))
    true_changes = Yardstick(World(), 3000).compute_guardrail_changes(serve)
    assert list(guardrails) == list(true_changes)
    for name, guardrail in guardrails.items():
        assert guardrail.change.low < true_changes[name] < guardrail.change.high


def test_evaluate_command_estimates_a_vector_that_loses_clicks(cli, trained_lake):
    result = cli("evaluate", "--lake", trained_lake, "--weights", "0.1,0.3,0.3,0.3", "--json")
    click = json.loads(result.stdout)["guardrails"]["click"]
    serve = create_fixed_policy((0.1, 0.3, 0.3, 0.3))
    true_change = Yardstick(World(), 3000).compute_guardrail_changes(serve)["click"]
    assert (result.code, click["status"]) == (0, "broken")
    assert click["change"]["low"] < true_change < click["change"]["high"]
    assert len(RunRegistry(trained_lake).list_runs()) == 1


@pytest.mark.slow
@pytest.mark.ci
def test_confounded_log_misleads_reward_model_but_not_gate(cli, tmp_path):
    write_log(simulate_confounded_sessions(4000, 14, explore=0.2), str(tmp_path / "log"))
    lake = tmp_path / "lake"
    cli("label", tmp_path / "log", "--lake", lake, "--set", "labels.related=lexical")
    production = f"fusion.production_weights={list(PRODUCTION_WEIGHTS)}"
    result = cli("train", "--lake", lake, "--set", production, "--set", "guardrails.max_loss=1")
    evaluation = RunRegistry(lake).find_newest_evaluated_run().evaluation
    challenger, incumbent = evaluation.offline["challenger"], evaluation.offline["incumbent"]
    assert (result.code, evaluation.promotable) == (0, False)
    assert challenger.reward_model > incumbent.reward_model + 0.02
    # On a sound log a policy lowers the click weight and beats every fixed vector. A misled one
    # does neither.
    assert challenger.weights[0] > incumbent.weights[0]
    yardstick = Yardstick(World(), 3000)
    best_fixed = yardstick.satisfaction(create_fixed_policy(yardstick.best_fixed))
    assert yardstick.satisfaction(served_by(Ranker.load(lake, "latest"))) < best_fixed
