"""The Python calls and the install that the manual documents for serving."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
import venv
from collections import Counter
from datetime import UTC, datetime, time, timedelta
from pathlib import Path

import numpy as np
import pytest

from safro import Decisions, Histories, Ranker
from safro.errors import InputError
from safro.fusion_settings import FusionSettings
from safro.lake.manifest import Manifest
from safro.lake.registry import Registry
from safro_cli.simulator.log import START
from safro_cli.simulator.sessions import simulate_sessions
from safro_cli.simulator.world import World
from tests.support.manual import read_code_blocks
from tests.support.server import start_server, wait_until

ROOT = Path(__file__).parents[2]
SCORES = [[0.9, 0.1, 0.2, 0.4], [0.2, 0.8, 1.5, 0.9], [0.4, 0.4, 0.6, 0.7]]


def read_walkthrough(language):
    return read_code_blocks("serving.md", language, "From a formula to a promoted model")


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


def test_documented_formula_ranks_and_matches_its_settings_file():
    section = "Describe your formula"
    exec("\n".join(read_code_blocks("training.md", "python", section)), names := {})
    (config,) = read_code_blocks("training.md", "toml", section)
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


def send_simulated_traffic(server, request, feedback_row):
    """Send a week of searches shaped as `request`, and return rows shaped as `feedback_row`."""
    world, feedback_rows, search_ids = World(), [], []

    def serve_requests(requests):
        responses = []
        for index, user in enumerate(requests.user.tolist()):
            day = START + timedelta(days=requests.day)
            start = datetime.combine(day, time(), UTC)
            scores = requests.scores[index].T.tolist()
            search = {
                "query": requests.queries[index],
                "user_id": f"u{user}",
                "search_id": None,
                "ts": (start + timedelta(seconds=seconds[user, requests.day])).isoformat(),
                "item_ids": [f"v{number}" for number in range(len(scores[0]))],
                "scores": dict(zip(world.fusion.objectives, scores, strict=True)),
            }
            result = server.send_request("/v1/rank", request | search, connection=connection)
            responses.append(result.parse_json())
        search_ids[:] = [response["search_id"] for response in responses]
        return Decisions(None, [response["order"] for response in responses], None, "")

    seconds = Counter()
    with server.open_connection() as connection:
        for round_ in simulate_sessions(world, serve_requests, 600, 7, seed=0):
            for user, is_satisfied in zip(round_.requests.user, round_.satisfied, strict=True):
                seconds[user, round_.requests.day] += 900 if is_satisfied else 60
            for row, slot in np.argwhere(round_.feedback["click"][:, :-1]).tolist():
                amounts = {name: float(each[row, slot]) for name, each in round_.feedback.items()}
                ids = {"search_id": search_ids[row], "item_id": f"v{round_.shown[row, slot]}"}
                feedback_rows.append({key: (ids | amounts)[key] for key in feedback_row})
    return feedback_rows


@pytest.mark.slow
@pytest.mark.ci
def test_walkthrough_leads_from_a_formula_to_a_promoted_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(block) for block in read_walkthrough("sh")]
    serve_config, post_search, run_pipeline, serve_lake, promote, get_health = commands

    def run_curl(command):
        command = [word.replace(":8000/", f":{server.port}/") for word in command]
        return json.loads(subprocess.check_output([*command, "--silent", "--noproxy", "*"]))

    def run_safro(command):
        result = cli(*command[1:])
        assert result.code == 0, result.stderr

    Path("safro.toml").write_text(read_walkthrough("toml")[0])
    request, feedback_row = json.loads(post_search[-1]), read_walkthrough("json")[0]
    with start_server(*serve_config[2:]) as server:
        rows = send_simulated_traffic(server, request, json.loads(feedback_row))
    Path("feedback").mkdir()
    Path("feedback/week.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run_safro(run_pipeline)
    (run,) = Registry("lake").list_runs()
    assert Manifest.read("lake").feedback_match_rate == 1
    with start_server(*serve_lake[2:]) as server:
        production = Ranker.load("lake", "production").rank("q", request["scores"])
        assert production.weights.tolist() == [0.4, 0.2, 0.2, 0.2]
        assert sorted(run_curl(post_search)["order"]) == [0, 1]
        run_safro(promote)
        wait_until(lambda: run_curl(get_health)["model"] == run.run_id)
        actual, expected = run_curl(post_search), Ranker.load("lake")
        decision = expected.rank(request["query"], request["scores"], user_id=request["user_id"])
        assert actual["greedy_weights"] == decision.greedy_weights.tolist()
        run_safro(["safro", "rollback", "--lake", "lake"])
        wait_until(lambda: run_curl(get_health)["model"] == "production")


@pytest.mark.slow
def test_serving_install_runs_walkthrough_without_spark_or_torch(format_1, tmp_path):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    for line in read_code_blocks("serving.md", "sh", "Install")[0].splitlines():
        pip = [sys.executable, "-m", "pip", "--python", python]
        subprocess.run([*pip, *line.split()[1:], "--no-compile"], cwd=ROOT, check=True)
    packages = {path.name for path in (tmp_path / "venv").glob("lib/*/site-packages/*")}
    assert "onnxruntime" in packages
    assert not packages & {"pyspark", "torch"}
    body = re.search(r"--json '(.*?)'", read_walkthrough("sh")[1], re.DOTALL)[1]
    options = {"command": [python.with_name("safro")], "cwd": tmp_path, "env": {}}
    with start_server("--lake", format_1 / "lake", "--histories", **options) as server:
        response = server.send_request("/v1/rank", body.encode()).parse_json()
    assert (response["model"], sorted(response["order"])) == ("first", [0, 1])
    (tmp_path / "safro.toml").write_text(read_walkthrough("toml")[0])
    with start_server("--config", "safro.toml", **options) as server:
        assert server.send_request("/v1/rank", body.encode()).status == 200
