"""`safro train` on a simulated lake."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from etl.tables.lake import Lake
from safro import Ranker
from safro.history import HISTORY_FEATURES
from safro.lake import storage
from safro_cli.commands.train import STEPS
from safro_cli.simulator.serving import served_by
from safro_cli.simulator.truth import Yardstick
from safro_cli.simulator.world import World
from safro_pipeline.run_record import RunRegistry
from safro_pipeline.steps.runs import load_reward_model, load_training_context
from training.algorithms.policy_training import fit_policy

SMALL_RUN = (
    *("--set", "training.reward_model_epochs=1", "--set", "training.policy_epochs=1"),
    *("--set", "evaluation.max_searches=1000"),
)


class InjectedCrash(BaseException):
    pass


@pytest.fixture
def lake(trained_lake, tmp_path):
    return shutil.copytree(trained_lake, tmp_path / "lake")


def test_promoted_policy_truly_gains_within_its_guardrails(trained_lake):
    ranker, yardstick = Ranker.load(trained_lake), Yardstick(World(), 3000, seed=1)
    assert ranker.model == "first"
    assert yardstick.share_of_gain(served_by(ranker), max_loss=0.02) > 0.7
    assert min(yardstick.compute_guardrail_changes(served_by(ranker)).values()) > -0.02


def test_unconstrained_policy_is_blocked_by_its_click_loss(cli, lake):
    (lake / "promotion.json").unlink()
    result = cli("train", "--lake", lake, "--set", "training.constrained=false", *SMALL_RUN)
    run = RunRegistry(lake).find_newest_evaluated_run()
    assert (result.code, run.evaluation.guardrails["click"].status) == (0, "broken")
    assert result.stdout.startswith("not promoted")
    assert Ranker.load(lake).rollout is None


@pytest.mark.slow
@pytest.mark.ci
def test_ranker_equals_torch_policy_on_logged_requests(trained_lake):
    lake, run = Lake(trained_lake), RunRegistry(trained_lake).find_run("first")
    context = load_training_context(lake, run)
    network, _ = fit_policy(context, load_reward_model(lake, run, context))
    block = next(context.examples.read_blocks("test", 500))
    request = context.encode_request(block, context.fusion.compute_terms(block.scores))
    expected = network(
        *(torch.from_numpy(request[name]) for name in ("characters", "dense_features"))
    )
    histories = [dict(zip(HISTORY_FEATURES, row, strict=True)) for row in block.history]
    served = Ranker.load(trained_lake).rank_batch(
        block.query, block.scores, block.contexts, histories
    )
    assert len(np.unique(served.weights, axis=0)) > 3
    np.testing.assert_array_equal(served.weights, expected.detach().numpy())


@pytest.mark.slow
@pytest.mark.ci
def test_stepwise_run_equals_whole_run_with_same_seed(cli, lake):
    state_before = lake.joinpath("promotion.json").read_bytes()
    cli("train", "--lake", lake, "--run-id", "whole", "--seed", 7, "--no-promote", *SMALL_RUN)
    cli("train", "--lake", lake, "--run-id", "other", "--seed", 8, "--no-promote", *SMALL_RUN)
    assert lake.joinpath("promotion.json").read_bytes() == state_before
    for step in (*STEPS, *STEPS):  # a retried step changes nothing
        options = (*SMALL_RUN, "--seed", 7) if step == "examples" else ()
        result = cli("train", "--lake", lake, "--step", step, "--run-id", "steps", *options)
        assert result.code == 0
    _, whole, other, steps = RunRegistry(lake).list_runs()
    assert steps.evaluation.test.number == 1  # the runs with --no-promote did not count
    assert (steps.policy, steps.evaluation) == (whole.policy, whole.evaluation)
    assert other.policy.sha256 != whole.policy.sha256


@pytest.mark.slow
@pytest.mark.ci
def test_crash_before_each_write_keeps_old_model_and_rerun_finishes(cli, lake, monkeypatch):
    write, crashed, written = storage.write_bytes, set(), []

    def write_on_second_try(location, content):
        name = location.rpartition("/")[2]
        if (key := (name, written.count("run.json") if name == "run.json" else 0)) not in crashed:
            crashed.add(key)
            raise InjectedCrash
        written.append(name)
        write(location, content)

    (lake / "promotion.json").unlink()
    # Without guardrails, even a small run gains enough to be promoted.
    command = ("train", "--lake", lake, "--set", "guardrails.max_loss=1", *SMALL_RUN)
    cli(*command, "--no-promote")
    monkeypatch.setattr(storage, "write_bytes", write_on_second_try)
    while True:
        assert Ranker.load(lake).model == "production"
        assert Ranker.load(lake, "latest").rank("q", [[1, 1, 1, 1]]).order.tolist() == [0]
        try:
            result = cli(*command)
            break
        except InjectedCrash:
            continue
    _, undisturbed, *_, last = RunRegistry(lake).list_runs()
    assert {"reward_model.safetensors", "policy.onnx", "promotion.json"} < {n for n, _ in crashed}
    assert (result.stdout, Ranker.load(lake).model) == ("promoted\n", last.run_id)
    assert (last.policy, last.evaluation) == (undisturbed.policy, undisturbed.evaluation)


@pytest.mark.slow
@pytest.mark.ci
def test_killed_run_leaves_no_lock_and_is_resumed(cli, lake):
    command = [sys.executable, "-m", "safro_cli", "train", "--lake", lake, *SMALL_RUN]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Training the policy" in line)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    result = cli("train", "--lake", lake, *SMALL_RUN)
    assert "Fitting the reward model" not in result.stderr
    assert [bool(run.verdict) for run in RunRegistry(lake).list_runs()] == [True, True]


@pytest.mark.slow
def test_like_exits_3_for_different_policy(cli, lake):
    cli("train", "--lake", lake, "--run-id", "quick", "--no-promote", *SMALL_RUN)
    RunRegistry(lake).save_run(RunRegistry(lake).find_run("quick").model_copy(update={"seed": 1}))
    assert cli("train", "--lake", lake, "--like", "quick").code == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--step", "policy"), "needs --run-id"),
        (("--step", "policy", "--run-id", "absent"), "no run absent"),
        (("--run-id", "../elsewhere"), "cannot be a run id"),
        (("--run-id", "first", "--seed", 3), "began with other settings"),
        (("--run-id", "first", "--set", "reward.top_k=3"), "reward.top_k"),
        (("--set", "labels.alpha=0.9"), "--restate"),
        (("--set", "fusion.default_range=[0.5, 0.9]"), "sums to 1"),
        (("--set", "reward.relevance_objective=rank"), "relevance_objective"),
    ],
)
def test_bad_usage_starts_no_run(cli, lake, arguments, message):
    result = cli("train", "--lake", lake, *arguments)
    assert result.code == 2
    assert message in result.stderr
    assert len(RunRegistry(lake).list_runs()) == 1


@pytest.mark.parametrize("step", STEPS[2:])
def test_step_error_names_missing_previous_step(cli, lake, step):
    cli("train", "--lake", lake, "--step", "examples", "--run-id", "new")
    result = cli("train", "--lake", lake, "--step", step, "--run-id", "new")
    assert result.code == 2
    assert f"--step {STEPS[STEPS.index(step) - 1]}" in result.stderr


def test_missing_lake_is_not_created(cli, tmp_path):
    assert cli("train", "--lake", tmp_path / "typo").code == 2
    assert not (tmp_path / "typo").exists()


def test_run_stores_no_user_and_no_rare_query(trained_lake):
    lake, run = Lake(trained_lake), RunRegistry(trained_lake).find_run("first")
    blocks = list(load_training_context(lake, run).examples.read_blocks("test"))
    pairs = {pair for block in blocks for pair in zip(block.query, block.user_id, strict=True)}
    queries, users = np.unique([query for query, _ in pairs], return_counts=True)
    stored = (trained_lake / "models/first/run.json").read_text()
    assert run.evaluation.rankings
    assert not any(json.dumps(q, ensure_ascii=False) in stored for q in queries[users < 5])
    assert not any(user in stored for _, user in pairs)
