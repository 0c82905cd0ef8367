"""`safro bundle`, checked against a port that imports nothing of SaFRO."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from safro import Ranker
from safro.errors import CorruptFileError
from safro.exploration import RelevanceConstraint
from tests.support.bundles import GRID, SHOP, add_run_with_objectives, create_lake, set_served

CLIENT = Path(__file__).with_name("independent_client.py")
RELEVANCE = RelevanceConstraint(objective="relevance", threshold=0.3, top_k=4)


def list_files(directory):
    return {str(p.relative_to(directory)) for p in directory.rglob("*") if p.is_file()}


def assert_client_agrees(directory, lake):
    results = json.loads(subprocess.check_output([sys.executable, "-I", CLIENT, directory]))
    examples = json.loads((directory / "examples.json").read_bytes())
    rankers = Ranker.from_bundle(directory), Ranker.load(lake)
    for result, example in zip(results, examples, strict=True):
        for name in ("characters", "weights", "order"):
            assert result.get(name) == example[name]
        if example["numbers"]:
            expected = np.array(example["numbers"], float)
            np.testing.assert_allclose(result["numbers"], expected, rtol=1e-6, atol=1e-9)
        user, actual = example["with_user"], result["with_user"]
        request = {name: example[name] for name in ("query", "context", "history")}
        assert (
            rankers[0].rank(**request, scores=example["scores"]).order.tolist() == example["order"]
        )
        request["scores"] = example["named_scores"]
        request |= {name: user[name] for name in ("user_id", "day", "explore")}
        for name in ("model", "weights", "order"):
            assert actual[name] == user[name]
        assert actual["propensity"] == pytest.approx(user["propensity"])
        for ranker in rankers:
            decision = ranker.rank(**request)
            assert (decision.model, decision.rollout) == (user["model"], user["rollout"])
            assert decision.order.tolist() == user["order"]
            assert decision.propensity == pytest.approx(user["propensity"])
    assert any(example["with_user"]["propensity"] < 0.1 for example in examples)
    return {example["with_user"]["model"] for example in examples}


@pytest.mark.parametrize(
    ("settings", "served", "expected_models"),
    [
        (SHOP, {}, {"production"}),
        (SHOP, {"canary": "first"}, {"production", "first"}),
        (GRID, {"promoted": "first"}, {"first"}),
        (
            SHOP,
            {"promoted": "first", "canary": "second", "holdback_share": 0.05},
            {"production", "first", "second"},
        ),
    ],
)
def test_independent_client_agrees(cli_without_spark, tmp_path, settings, served, expected_models):
    lake = create_lake(tmp_path / "lake", settings, RELEVANCE)
    set_served(lake, **served)
    assert cli_without_spark("bundle", tmp_path / "out", "--lake", lake).code == 0
    assert assert_client_agrees(tmp_path / "out", lake) == expected_models


def test_independent_client_agrees_on_arms_with_other_objectives(cli_without_spark, tmp_path):
    lake = create_lake(tmp_path / "lake", SHOP, RELEVANCE)
    add_run_with_objectives(lake, "other", ("fresh", "click", "bm25"))
    set_served(lake, "first", canary="other", holdback_share=0.1)
    assert cli_without_spark("bundle", tmp_path / "out", "--lake", lake).code == 0
    assert assert_client_agrees(tmp_path / "out", lake) == {"production", "first", "other"}


def test_format_1_model_exports_over_its_format_1_bundle(cli_without_spark, format_1):
    assert cli_without_spark("bundle", format_1 / "bundle", "--lake", format_1 / "lake").code == 0
    assert list_files(format_1 / "bundle") == {"policy.onnx", "manifest.json", "examples.json"}
    assert assert_client_agrees(format_1 / "bundle", format_1 / "lake") == {"first"}


def test_bundle_follows_rollback_and_keeps_foreign_files(cli_without_spark, lake, tmp_path):
    directory = tmp_path / "out"
    set_served(lake, "first", canary="second", holdback_share=0.1)
    cli_without_spark("bundle", directory, "--lake", lake)
    (directory / "arms/second/notes.txt").write_text("not SaFRO's")
    ranker = Ranker.from_bundle(directory)
    set_served(lake)
    cli_without_spark("bundle", directory, "--lake", lake)
    assert ranker.reload()
    assert (ranker.model, ranker.rollout) == ("production", None)
    assert list_files(directory) == {"manifest.json", "examples.json", "arms/second/notes.txt"}


def test_model_option_exports_no_allocation(cli_without_spark, lake, tmp_path):
    set_served(lake, "first", canary="second")
    cli_without_spark("bundle", tmp_path / "out", "--lake", lake, "--model", "latest")
    ranker = Ranker.from_bundle(tmp_path / "out")
    assert (ranker.model, ranker.rollout) == ("second", None)


def test_damaged_arm_is_refused(cli_without_spark, lake, tmp_path):
    set_served(lake, canary="first")
    cli_without_spark("bundle", tmp_path / "out", "--lake", lake)
    (tmp_path / "out/arms/first/policy.onnx").write_bytes(b"truncated")
    with pytest.raises(CorruptFileError):
        Ranker.from_bundle(tmp_path / "out")


@pytest.mark.parametrize("name", ["manifest.json", "examples.json", "policy.onnx"])
def test_foreign_file_is_not_replaced(cli_without_spark, lake, tmp_path, name):
    (tmp_path / name).write_text("foreign")
    assert cli_without_spark("bundle", tmp_path, "--lake", lake).code == 2
    assert (tmp_path / name).read_text() == "foreign"


@pytest.mark.parametrize("target", [".", "models/first/bundle"])
def test_lake_files_are_not_replaced(cli_without_spark, lake, target):
    before = (lake / target / "manifest.json").read_bytes()
    assert cli_without_spark("bundle", lake / target, "--lake", lake).code == 2
    assert (lake / target / "manifest.json").read_bytes() == before
