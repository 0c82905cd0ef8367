"""Run records, production weights and test counting, on a format 1 lake and without Spark."""

import json

import pytest

from etl.settings import USUAL_OBJECTIVES
from etl.tables.lake import Lake
from safro.errors import SettingsError
from safro.fusion import Fusion
from safro.lake.registry import RUN_FORMAT
from safro_pipeline.context import StepContext
from safro_pipeline.run_record import RunRegistry
from safro_pipeline.steps.evaluate import count_as_test, find_significance_level
from safro_pipeline.steps.runs import get_run_settings
from training.evaluation.records import SignificanceTest

ARMS = [(0.4, 0.2, 0.2, 0.2), (0.1, 0.3, 0.3, 0.3), (0.7, 0.1, 0.1, 0.1), (0.2, 0.2, 0.2, 0.4)]


@pytest.fixture
def lake(format_1):
    return Lake(format_1 / "lake")


@pytest.fixture
def run(lake):
    """A run whose evaluation was a first test."""
    run = RunRegistry(lake.location).find_newest_evaluated_run()
    run.evaluation.test = SignificanceTest(number=1, level=0.0125, low=-0.1, high=0.1)
    return run


def copy_run(run, name, **changes):
    policy = run.policy.model_copy(update={"sha256": name})
    return run.model_copy(update={"run_id": name, "policy": policy, **changes})


def set_logged_arms(format_1, counts):
    """Return the lake as if it had logged ARMS this often, and never served a model."""
    (format_1 / "lake/promotion.json").unlink()
    lake = Lake(format_1 / "lake")
    weight_counts = tuple(zip(ARMS, counts, strict=True))
    lake.read_manifest().with_changes(weight_counts=weight_counts).write(lake.location)
    return lake


def is_subset(stored, printed):
    if isinstance(stored, dict):
        return all(is_subset(value, printed[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return all(is_subset(*pair) for pair in zip(stored, printed, strict=True))
    return stored == printed


def test_models_json_keeps_every_key_of_format_1_evaluation(cli_without_spark, format_1):
    printed = json.loads(cli_without_spark("models", "--lake", format_1 / "lake", "--json").stdout)
    assert printed
    for record in printed:
        stored = json.loads((format_1 / "lake/models" / record["run_id"] / "run.json").read_text())
        assert stored["format_version"] == 1
        assert is_subset(stored["evaluation"], record["evaluation"])
        assert record["settings"]["guardrails"]["max_loss"] == 1


def test_format_1_run_is_saved_as_format_2_unchanged(lake, run):
    registry = RunRegistry(lake.location)
    registry.save_run(run)
    assert registry.find_run(run.run_id).model_dump() == run.model_dump()
    assert lake.registry.find_run(run.run_id).format_version == RUN_FORMAT


@pytest.mark.parametrize(
    ("changes", "incumbent", "expected_number"),
    [({}, None, 2), ({"no_promote": True}, None, 1), ({"evaluation": None}, None, 1), ({}, "b", 1)],
)
def test_only_earlier_tests_of_same_incumbent_count(run, changes, incumbent, expected_number):
    earlier, incumbent = copy_run(run, "earlier", **changes), incumbent or run.evaluation.incumbent
    assert find_significance_level([earlier], run, incumbent).number == expected_number


def test_rerun_of_same_policy_on_same_data_keeps_its_level(run):
    runs, incumbent = [run, copy_run(run, "later")], run.evaluation.incumbent
    rerun = run.model_copy(update={"run_id": "rerun", "evaluation": None})
    assert find_significance_level(runs, rerun, incumbent) == find_significance_level(
        [], run, incumbent
    )


def test_submitting_no_promote_run_makes_it_count(lake, run):
    with (context := StepContext(lake)).lock_lake():
        count_as_test(context, run.model_copy(update={"no_promote": True}))
    runs = RunRegistry(lake.location).list_runs()
    level = find_significance_level(runs, copy_run(run, "next"), run.evaluation.incumbent)
    assert level.number == 2


def test_dominant_vector_is_inferred_as_production_weights(format_1):
    lake = set_logged_arms(format_1, [900, 50, 30, 20])
    assert get_run_settings(StepContext(lake)).fusion.production_weights == ARMS[0]


def test_equal_arms_need_named_production_weights(cli_without_spark, format_1):
    lake = set_logged_arms(format_1, [260, 250, 250, 240])
    with pytest.raises(SettingsError, match=r"fusion\.production_weights"):
        get_run_settings(StepContext(lake))
    assert cli_without_spark("train", "--lake", lake.location).code == 2
    overrides = {"fusion": {"production_weights": ARMS[3], "action_space": "logged"}}
    fusion = get_run_settings(StepContext(lake, overrides)).fusion
    assert (fusion.production_weights, list(fusion.logged_weights)) == (ARMS[3], ARMS)


@pytest.mark.parametrize("weights", ["0.5,0.5", "-1,2", "0,0,0,0", "nan,1,1,1", "a,b,c,d", ""])
def test_evaluate_refuses_invalid_weights(cli_without_spark, lake, weights):
    result = cli_without_spark("evaluate", "--lake", lake.location, "--weights", weights)
    assert result.code == 2
    assert "--weights" in result.stderr


@pytest.mark.parametrize(
    ("fusion", "expected_weights", "expected_ranges"),
    [
        ({"objectives": ["relevance", "click", "long_play"]}, (0.2, 0.4, 0.2), {}),
        ({"objectives": ["new", *USUAL_OBJECTIVES]}, (0, *ARMS[0]), {}),
        (
            {"objectives": ["click", "new"], "action_space": "relative"},
            (0.4, 0),
            {"new": (-0.2, 0.2)},
        ),
    ],
)
def test_run_takes_the_production_weights_by_name(lake, fusion, expected_weights, expected_ranges):
    settings = get_run_settings(StepContext(lake, {"fusion": fusion}))
    assert settings.fusion.production_weights == expected_weights
    assert settings.fusion.ranges == expected_ranges
    assert settings.deployed_production.objectives == USUAL_OBJECTIVES
    assert Fusion(settings.fusion).actions.weights.any(axis=0).all()


def test_other_objectives_keep_the_stored_fusion_settings(lake):
    manifest, ranges = lake.read_manifest(), {"click": [0, 1], "relevance": [0, 2]}
    fusion = manifest.settings["fusion"] | {"action_space": "relative", "ranges": ranges}
    manifest.with_changes(settings=manifest.settings | {"fusion": fusion}).write(lake.location)
    actual = StepContext(lake, {"fusion": {"objectives": ["click", "new"]}}).settings.fusion
    assert (actual.action_space, actual.ranges) == ("relative", {"click": (0, 1)})
