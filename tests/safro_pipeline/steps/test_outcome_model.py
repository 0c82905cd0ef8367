import os
import shutil

import psutil
import pytest

from etl.tables.lake import Lake
from safro_pipeline.run_record import RunRegistry
from safro_pipeline.steps import outcome_model
from safro_pipeline.steps.evaluate import evaluate_run
from safro_pipeline.steps.outcome_model import prefetch_outcome_model

pytestmark = pytest.mark.skipif(os.process_cpu_count() == 1, reason="no child starts on one core")


@pytest.fixture
def lake(trained_lake, tmp_path, monkeypatch):
    monkeypatch.setattr(outcome_model, "_MIN_VALIDATION_SEARCHES", 0)
    return Lake(shutil.copytree(trained_lake, tmp_path / "lake"))


@pytest.fixture
def run(lake):
    return RunRegistry(lake.location).find_run("first").model_copy(update={"evaluation": None})


def test_evaluation_is_the_same_with_the_childs_model(lake, run):
    os.remove(lake.get_path("promotion.json"))
    expected = RunRegistry(lake.location).find_run("first").evaluation
    with prefetch_outcome_model(lake, run) as prefetched, lake.open_writer() as writer:
        model = prefetched()
        assert model
        assert evaluate_run(writer, run, lambda: model).evaluation == expected


def test_failed_child_gives_no_model(lake, run):
    with prefetch_outcome_model(lake, run.model_copy(update={"run_id": "missing"})) as prefetched:
        assert prefetched() is None


def test_error_in_the_parent_ends_the_child(lake, run):
    others = set(psutil.Process().children())
    with pytest.raises(KeyError), prefetch_outcome_model(lake, run):
        [child] = set(psutil.Process().children()) - others
        raise KeyError
    assert not child.is_running()
