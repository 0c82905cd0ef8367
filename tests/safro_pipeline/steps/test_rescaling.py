"""Accepting a rescaling, on a format 1 lake and without Spark."""

from datetime import timedelta

import pytest

from etl.tables.lake import Lake
from safro_pipeline.context import StepContext
from safro_pipeline.steps.rescaling import find_training_delay
from tests.support.copied_runs import copy_run


@pytest.mark.parametrize(
    ("score", "day", "expected"),
    [("clicks", "2025-03-04", "no score named clicks"), ("click", "2999-01-01", "in the future")],
)
def test_accept_exits_2_for_bad_arguments(cli_without_spark, format_1, score, day, expected):
    result = cli_without_spark("accept", score, "--day", day, "--lake", format_1 / "lake")
    assert result.code == 2
    assert expected in result.stderr


def test_training_waits_only_for_a_rescaled_objective(cli_without_spark, format_1):
    lake = Lake(format_1 / "lake")
    manifest = lake.read_manifest()
    manifest.with_changes(rescalings={"click": manifest.through}).write(lake.location)
    for options in ((), ("--step", "policy", "--run-id", "tonight")):
        result = cli_without_spark("train", "--lake", lake.location, *options)
        assert (result.code, result.stdout.partition(":")[0]) == (0, "not trained")
    without_click = {"fusion": {"objectives": ["long_play", "relevance"]}}
    assert find_training_delay(StepContext(lake, without_click)) is None


def test_run_from_before_a_rescaling_is_not_promoted(cli_without_spark, format_1):
    lake = Lake(format_1 / "lake")
    copy_run(lake.location, lake.location, "second")
    manifest = lake.read_manifest()
    rescalings = {"click": min(manifest.days) - timedelta(days=1)}
    manifest.with_changes(rescalings=rescalings).write(lake.location)
    options = ("--step", "promote", "--run-id", "second", "--lake", lake.location)
    assert "rescaled since it was trained" in cli_without_spark("train", *options).stderr
    assert lake.registry.read_promotion_state().promoted != "second"
