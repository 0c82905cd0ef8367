"""The Python calls and the install that the serving pages document."""

import json
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from safro import Histories, Ranker
from safro.errors import InputError
from safro.fusion_settings import FusionSettings
from tests.support.server import start_server

ROOT = Path(__file__).parents[2]
SCORES = [[0.9, 0.1, 0.2, 0.4], [0.2, 0.8, 1.5, 0.9], [0.4, 0.4, 0.6, 0.7]]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_serving_page_runs(format_1, monkeypatch):
    monkeypatch.chdir(format_1)
    exec("\n".join(read_code_blocks("serving.md", "python")), names := {})
    results = names["record"]["results"]
    assert [(result["item_id"], result["position"]) for result in results] == [
        ("v2", 1),
        ("ad7", 2),
        ("v1", 3),
        ("v3", None),
    ]


def test_fusion_page_runs():
    exec("\n".join(read_code_blocks("fusion.md", "python")), names := {})
    (config,) = read_code_blocks("fusion.md", "toml")
    assert FusionSettings(**tomllib.loads(config)["fusion"]) == names["settings"]


def test_calls_documented_for_format_1_still_run(format_1):
    ranker, histories = Ranker.load(format_1 / "lake"), Histories.load(format_1 / "lake")
    decision = ranker.rank(
        query="guitar tutorial",
        scores=SCORES,
        context={"device": "ios", "age_days": 12.0},
        history=histories.get("u0000042"),
        explore=0.1,
    )
    record = decision.record(
        user_id="u0000042",
        ts="2025-04-14T09:30:00Z",
        search_id="a81f",
        item_ids=["v1", "v2", "v3"],
        shown=2,
        feedback={"click": {"v2": 1}},
    )
    assert json.loads(json.dumps(record))["weights"] == decision.weights.tolist()
    assert [result["position"] for result in record["results"]] == [1, 2, None]
    batch = ranker.rank_batch(["guitar tutorial", "funny kitten"], [SCORES, SCORES[:2]])
    assert (batch.weights.shape, batch.propensities.tolist()) == ((2, 4), [1, 1])
    assert [len(order) for order in batch.orders] == [3, 2]
    settings = FusionSettings(objectives=ranker.objectives, production_weights=(0.4, 0.2, 0.2, 0.2))
    rankers = [
        *(Ranker.load(lake=format_1 / "lake", model=m) for m in ("first", "latest", "production")),
        Ranker.from_bundle(folder=format_1 / "bundle"),
        Ranker.from_weights(settings),
    ]
    models = [ranker.rank("q", SCORES).model for ranker in rankers]
    assert models == ["first", "first", "production", "first", "production"]
    assert not any(ranker.reload() for ranker in rankers)
    with pytest.raises(InputError):
        ranker.rank("q", [[0, 0, -1, 0]])


def test_serving_group_is_subset_of_dependencies():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(config["dependency-groups"]["serving"]) < set(config["project"]["dependencies"])


@pytest.mark.slow
def test_serving_install_runs_http_page_without_spark_or_torch(format_1, tmp_path):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    for line in read_code_blocks("serving.md", "sh")[0].splitlines():
        pip = [sys.executable, "-m", "pip", "--python", python]
        subprocess.run([*pip, *line.split()[1:], "--no-compile"], cwd=ROOT, check=True)
    packages = {path.name for path in (tmp_path / "venv").glob("lib/*/site-packages/*")}
    assert "onnxruntime" in packages
    assert not packages & {"pyspark", "torch"}
    body = re.search(r"--json '(.*?)'", read_code_blocks("http.md", "sh")[1], re.DOTALL)[1]
    options = {"command": [python.with_name("safro")], "cwd": tmp_path, "env": {}}
    with start_server("--lake", format_1 / "lake", "--histories", **options) as server:
        response = server.send_request("/v1/rank", body.encode()).parse_json()
    assert (response["model"], sorted(response["order"])) == ("first", [0, 1])
