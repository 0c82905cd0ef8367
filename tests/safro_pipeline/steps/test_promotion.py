"""The commands that change what is served, on a format 1 lake. None of them starts Spark."""

import json

import pytest

from etl.tables.lake import Lake
from etl.tables.lock import acquire_lock
from safro import Ranker
from tests.support.copied_runs import copy_run

UNPROVED = {"verdict": "inconclusive", "promotable": False, "canary_eligible": True}
MANUAL = ("--set", "rollout.approval=manual")


@pytest.fixture
def lake(format_1):
    return format_1 / "lake"


@pytest.fixture
def first(lake):
    """The id of the run that the lake serves."""
    return Lake(lake).registry.read_promotion_state().promoted


@pytest.fixture
def safro(cli_without_spark, lake):
    return lambda *arguments: cli_without_spark(*arguments, "--lake", lake)


def submit_run(safro, run_id, *options):
    result = safro("train", "--step", "promote", "--run-id", run_id, *options)
    assert result.code == 0, result.stderr
    return result.stdout.strip()


def read_status(safro, *keys):
    status = json.loads(safro("status", "--json").stdout)
    return tuple(status[key] for key in keys)


def count_users(lake):
    """Return how many of 2,000 users each model serves."""
    ranker = Ranker.load(lake)
    models = [ranker.rank("q", [], user_id=f"u{index}").model for index in range(2000)]
    return {model: models.count(model) for model in set(models)}


def test_proved_run_is_promoted_with_a_holdback(safro, lake):
    copy_run(lake, lake, "second")
    assert [submit_run(safro, "second") for _ in range(2)] == ["promoted"] * 2
    assert count_users(lake) == pytest.approx({"second": 1900, "production": 100}, abs=35)
    assert read_status(safro, "serving") == ({"second": 0.95, "production": 0.05},)


def test_promising_run_becomes_the_canary(safro, lake, first):
    copy_run(lake, lake, "second", **UNPROVED)
    assert submit_run(safro, "second") == "canary: second"
    assert read_status(safro, "promoted", "canary") == (first, "second")
    assert count_users(lake)["second"] == pytest.approx(200, abs=45)
    assert Ranker.load(lake).rank("q", []).model == first
    assert safro("rollback", "--canary").code == 0
    assert read_status(safro, "promoted", "canary", "rollback_holds") == (first, None, True)


@pytest.mark.parametrize(
    "evaluation",
    [
        *({"verdict": verdict, "promotable": False} for verdict in ("worse", "inconclusive")),
        {"promotable": False, "blockers": ["Revenue falls."]},
        {"incumbent": "production"},
        UNPROVED | {"incumbent": "production"},
    ],
)
def test_ineligible_run_leaves_the_promotion_state_unchanged(safro, lake, evaluation):
    copy_run(lake, lake, "second", **evaluation)
    before = (lake / "promotion.json").read_bytes()
    assert submit_run(safro, "second").startswith("not promoted: ")
    assert (lake / "promotion.json").read_bytes() == before


def test_verdict_on_labels_since_redefined_does_not_promote(safro, lake, first):
    copy_run(lake, lake, "second")
    manifest = Lake(lake).read_manifest()
    manifest.settings["labels"]["alpha"] = 0.9
    manifest.write(str(lake))
    submit_run(safro, "second")
    assert read_status(safro, "promoted") == (first,)


def test_manual_approval_serves_nothing_until_promote(safro, lake, first):
    assert safro("promote").code == 2
    copy_run(lake, lake, "second")
    assert submit_run(safro, "second", *MANUAL).startswith("not promoted")
    assert count_users(lake) == {first: 2000}
    assert read_status(safro, "awaiting_approval") == ("second",)
    assert safro("promote", "--canary", *MANUAL).code == 0
    assert read_status(safro, "promoted", "canary") == (first, "second")
    assert safro("promote", "second", *MANUAL).code == 0
    assert read_status(safro, "promoted", "canary") == ("second", None)
    assert safro("promote", "second", "--canary").code == 2


def test_rollback_holds_until_it_is_lifted(safro, lake, first):
    copy_run(lake, lake, "second")
    copy_run(lake, lake, "third")
    submit_run(safro, "second")
    with acquire_lock(str(lake)):  # a night's run does not delay it
        assert safro("rollback").code == 0
    assert submit_run(safro, "third").startswith("not promoted")
    assert safro("rollback", "--lift").code == 0
    assert submit_run(safro, "second").startswith("not promoted")
    assert submit_run(safro, "third") == "promoted"
    states = {run["run_id"]: run["state"] for run in json.loads(safro("models", "--json").stdout)}
    assert states == {first: "replaced", "second": "rolled back", "third": "served (evaluation)"}


def test_last_rollback_restores_the_production_weights(safro, lake):
    manifest = Lake(lake).read_manifest()
    manifest.with_changes(weight_counts=(((0.1, 0.1, 0.1, 0.7), 10**6),)).write(str(lake))
    assert safro("rollback").code == 0
    assert Ranker.load(lake).rank("q", []).weights.tolist() == [0.4, 0.2, 0.2, 0.2]
    assert safro("rollback").code == 2


def test_promote_refuses_a_missing_or_damaged_run(safro, lake):
    copy_run(lake, lake, "second")
    (lake / "models/second/bundle/policy.onnx").write_bytes(b"damaged")
    before = (lake / "promotion.json").read_bytes()
    assert [safro("promote", run_id).code for run_id in ("absent", "second")] == [2, 2]
    assert (lake / "promotion.json").read_bytes() == before


def test_run_with_unknown_production_weights_is_served_without_a_holdback(safro, lake):
    copy_run(lake, lake, "second")
    Lake(lake).read_manifest().with_changes(weight_counts=()).write(str(lake))
    (lake / "promotion.json").unlink()
    assert safro("promote", "second", "--canary").code == 2
    assert safro("promote", "second").code == 0
    assert safro("rollout").stdout.startswith("unchanged")
    assert count_users(lake) == {"second": 2000}


def test_rollout_gives_a_format_1_model_a_holdback_once(safro, first):
    assert not safro("rollout").stdout.startswith("unchanged")
    assert safro("rollout").stdout.startswith("unchanged")
    assert read_status(safro, "serving") == ({first: 0.95, "production": 0.05},)
