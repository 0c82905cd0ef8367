"""The score changes in docs/rollout.md, run as written while one Ranker serves every request."""

import json
import shlex
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from safro import FusionSettings, Ranker
from safro.lake.manifest import Manifest
from safro.lake.registry import Registry
from safro_pipeline.run_record import RunRegistry
from tests.support.logs import START, get_day
from tests.support.manual import list_code_blocks
from training.data.examples import Examples

USER_COUNT, CANDIDATE_COUNT = 400, 6
ITEM_IDS = [f"i{index}" for index in range(CANDIDATE_COUNT)]
OTHER_SETTINGS = """
[labels]
related = "lexical"
[training]
policy_epochs = 1
reward_model_epochs = 1
"""


class SearchService:
    """Serves days of requests with the Python code `request_code`, and logs them."""

    def __init__(self, ranker):
        self.ranker, self.day_count, self.click_scale = ranker, 0, 1
        self.request_code = "decision = ranker.rank(query, [*zip(click, rating)], explore=0.1)"
        self._rng = np.random.default_rng(0)

    def rank_request(self, user_id, query):
        click, rating, fresh = self._rng.random((3, CANDIDATE_COUNT))
        names = {"ranker": self.ranker, "query": query, "user_id": user_id}
        names |= {"click": click * self.click_scale, "rating": rating, "fresh": fresh}
        exec(self.request_code, names)
        return names["decision"], dict(zip(ITEM_IDS, self._rng.random() < click, strict=True))

    def list_served_objectives(self):
        """Reload, and return the objectives of each model that serves some user."""
        self.ranker.reload()
        decisions = [self.rank_request(f"u{user}", "desk")[0] for user in range(USER_COUNT)]
        return {decision.model: decision.objectives for decision in decisions}

    def write_days(self, day_count):
        """Log the next days, and return the arguments that label them."""
        path = Path(f"{self.day_count}.jsonl")
        with path.open("w") as file:
            for day in range(self.day_count, self.day_count + day_count):
                for user in np.flatnonzero(self._rng.random(USER_COUNT) < 0.8):
                    for second in self._rng.integers(86_400, size=2).tolist():
                        decision, clicks = self.rank_request(f"u{user}", f"q{second % 50}")
                        record = decision.record(
                            user_id=f"u{user}",
                            ts=START + timedelta(days=day, seconds=second),
                            item_ids=ITEM_IDS,
                            shown=3,
                            feedback={"click": clicks},
                        )
                        print(json.dumps(record), file=file)
        self.day_count += day_count
        through = get_day(self.day_count - 1)
        return f"{path} --through {through} --lake lake --config safro.toml"


@pytest.mark.slow
@pytest.mark.ci
def test_page_runs_with_no_failed_request(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = iter(list_code_blocks("rollout.md", "Change the scores or weights"))
    fusion = FusionSettings(objectives=("click", "rating"), production_weights=(0.6, 0.4))
    service, lake = SearchService(Ranker.from_weights(fusion, seed=0)), str(tmp_path / "lake")

    def run_command(line, expected_code=0):
        result = cli(*shlex.split(line)[1:])
        assert result.code == expected_code, result.stderr
        return result.stdout + result.stderr

    def run_blocks(count):
        output = ""
        for language, text in (next(blocks) for _ in range(count)):
            if language == "toml":
                Path("safro.toml").write_text(text + OTHER_SETTINGS)
            elif language == "python":
                service.request_code = text
            for line in text.splitlines() if language == "sh" else ():
                output += run_command(line)
                assert service.list_served_objectives()
        return output

    def read_run(run_id):
        return RunRegistry(lake).get_trained_run(run_id)

    run_blocks(1)
    run_command(f"safro label {service.write_days(4)}")
    service.ranker = Ranker.load(lake, seed=0)

    run_blocks(2)  # other weights, and a new score that nothing reads
    Path("safro.toml").write_text(OTHER_SETTINGS)
    run_command(f"safro run {service.write_days(3)}")
    assert read_run("latest").settings.fusion.objectives == ("click", "rating")
    run_command("safro promote latest --lake lake")
    first_id = Registry(lake).read_promotion_state().promoted

    run_blocks(2)  # a canary that reads it
    run = read_run("with-fresh")
    assert run.settings.fusion.production_weights == (0.7, 0.3, 0)
    assert Examples(lake, run.examples_version).list_days() == [get_day(4), get_day(5)]
    assert (run.evaluation.incumbent, run.evaluation.explored_searches) == (first_id, 0)
    assert run.evaluation.diagnostics.replay_rate == 1
    assert service.list_served_objectives() == {
        "production": ("click", "rating"),
        first_id: ("click", "rating"),
        "with-fresh": ("click", "rating", "fresh"),
    }
    run_command(f"safro label {service.write_days(1)}")

    run_blocks(3)  # an old score is retired
    evaluation = read_run("without-rating").evaluation
    assert "this run does not read rating" in evaluation.reason
    assert evaluation.diagnostics.replay_rate is None  # `rating` had a weight in every request
    assert set(service.list_served_objectives().values()) == {("click", "fresh")}
    run_command(f"safro label {service.write_days(1)}")
    run_command("safro check --days 1 --lake lake")

    service.click_scale = 100
    error = run_command(f"safro run {service.write_days(1)}", expected_code=3)
    assert f"`safro accept click --day {get_day(9)} --lake {lake}`" in error
    assert "tuned on the old one: production, without-rating" in run_blocks(2)
    assert "not trained" in run_command("safro run --lake lake")
    run_command(f"safro label {service.write_days(2)}")
    run_command("safro train --lake lake --step examples --run-id rescaled")
    assert list(Manifest.read(lake).example_days) == [get_day(10)]
    assert RunRegistry(lake).find_run("rescaled").settings.fusion.scales == {"click": 0.01}
    assert next(blocks, None) is None

    while Registry(lake).read_promotion_state().production.production_weights != (0.6, 0.4):
        run_command("safro rollback --lake lake")
        served = service.list_served_objectives()
    assert served == {"production": ("click", "rating")}
