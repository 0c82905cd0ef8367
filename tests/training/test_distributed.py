import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from safro import Ranker
from safro_pipeline.run_record import RunRegistry
from tests.support.synthetic_examples import IntentProblem, create_context, write_examples


def run_torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", *map(str, arguments)]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_two_processes_with_unequal_shards_learn_one_policy(tmp_path):
    write_examples(tmp_path, IntentProblem(), shard_shares=(0.2, 0.8))
    run_torchrun("tests.training.distributed_worker", tmp_path)
    small, large = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert small["row_count"] + large["row_count"] == create_context(
        tmp_path, IntentProblem()
    ).examples.count_searches("train")
    assert large["row_count"] > 3 * small["row_count"]
    assert small["digest"] == large["digest"]
    assert min(small["learn"][1], small["funny"][0]) > 0.55


@pytest.mark.slow
def test_train_command_runs_under_torchrun(cli, trained_lake, tmp_path):
    lake = shutil.copytree(trained_lake, tmp_path / "lake")
    step = ("train", "--lake", lake, "--run-id", "distributed", "--step")
    quick = ("--set", "training.reward_model_epochs=1", "--set", "training.policy_epochs=1")
    assert cli(*step, "examples", *quick).code == 0
    run_torchrun("safro_cli", *step, "reward-model")
    run_torchrun("safro_cli", *step, "policy")
    assert len(RunRegistry(str(lake)).find_run("distributed").policy.curve) == 1
    assert len(Ranker.load(lake, "distributed").rank("chess", [[0.5] * 4] * 3).order) == 3


def test_other_steps_are_refused_under_torchrun(cli_without_spark, format_1, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    result = cli_without_spark("train", "--lake", format_1 / "lake")
    assert result.code == 2
    assert "--step reward-model" in result.stderr
