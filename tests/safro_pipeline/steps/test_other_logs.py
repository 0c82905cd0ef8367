"""Training on logs that the simulator did not write."""

import json
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from etl.tables.lake import Lake
from safro import Ranker
from safro_pipeline.run_record import RunRegistry
from safro_pipeline.steps.runs import load_training_context
from training.data.examples import SPLITS, Examples

START = datetime(2026, 2, 1, tzinfo=UTC)
LEXICAL = ("--set", "labels.related=lexical")


def generate_searches(days, users=150):
    for day in days:
        for user in range(users):
            for turn in range(2):
                ts = START + timedelta(days=day, hours=turn + 1, seconds=user)
                yield f"{day}-{user}-{turn}", f"u{user:03d}", ts, f"query {user % 5} {turn}"


def write_flat_log(path, objectives, sizes, days=range(4), users=150):
    """Ordered by equal weights, which it does not log. Only the first objective has feedback."""
    rng, rows = np.random.default_rng(0), []
    for number, (search, user, ts, query) in enumerate(generate_searches(days, users)):
        request = {"search_id": search, "user_id": user, "ts": ts.isoformat(), "query": query}
        scores = rng.random((sizes[number % len(sizes)], len(objectives)))
        rows += [request] * (len(scores) == 0)
        for index, item in enumerate(np.argsort(-np.log1p(scores).sum(axis=1)), start=1):
            shown = {"position": index, objectives[0]: int(rng.random() < 0.3)} if index < 6 else {}
            options = {f"score_{name}": scores[item, j] for j, name in enumerate(objectives)}
            rows.append({**request, "item_id": f"i{item}", **options, **shown})
    pd.DataFrame(rows).convert_dtypes().to_csv(path, index=False)
    return path


def run_successfully(cli, *arguments):
    result = cli(*arguments)
    assert result.code == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def first_night(cli, tmp_path_factory):
    """A team with two objectives, ragged lists and no exploration."""
    directory = tmp_path_factory.mktemp("ragged")
    log = write_flat_log(directory / "log.csv", ["buy", "match"], [0, 3, 3, 1, 8, 8, 8, 8, 8, 200])
    run_successfully(cli, "label", log, "--lake", directory / "lake", *LEXICAL)
    options = ("--set", "fusion.production_weights=[0.5, 0.5]")
    return directory / "lake", run_successfully(
        cli, "train", "--lake", directory / "lake", *options
    )


def test_ragged_lists_all_label_and_those_with_candidates_train(first_night):
    run = RunRegistry(first_night[0]).list_runs()[0]
    context = load_training_context(Lake(first_night[0]), run)
    assert sum(day.labelled for day in run.manifest.days.values()) == 600
    assert sum(run.data.searches.values()) == 540
    blocks = list(context.examples.read_blocks("train"))
    assert {block.scores.shape[1] for block in blocks} == {1, 3, 8, 200}
    for block in blocks:
        lists = context.rank_top_k(
            context.fusion.compute_terms(block.scores), context.fusion.actions.weights
        )
        assert lists.max() < block.scores.shape[1]


def test_log_without_exploration_gives_an_unverifiable_model_and_a_power_analysis(first_night):
    lake, result = first_night
    run = RunRegistry(lake).list_runs()[0]
    assert result.stdout in ("not promoted: unverifiable\n", f"canary: {run.run_id}\n")
    assert run.verdict == "unverifiable"
    assert [list(plan.metric_costs) for plan in run.evaluation.advice.plans] == [["buy"]] * 3
    assert run.evaluation.diagnostics.replay_rate == 1
    assert Ranker.load(lake).rank("q", [[0, 1]]).weights.tolist() == [0.5, 0.5]
    assert Ranker.load(lake, run.run_id).rank("q", [[0, 0], [1, 1]]).order.tolist() == [1, 0]


@pytest.fixture(scope="module")
def explored_lake(cli, first_night, tmp_path_factory):
    """Ten days later: the team has served the Ranker with exploration, and logged its records."""
    directory, rng = tmp_path_factory.mktemp("explored"), np.random.default_rng(0)
    lake = shutil.copytree(first_night[0], directory / "lake")
    ranker, items = Ranker.load(lake, seed=0), [f"i{number}" for number in range(8)]
    with (directory / "served.jsonl").open("w") as file:
        for search, user, ts, query in generate_searches(range(4, 14)):
            decision = ranker.rank(query, rng.random((8, 2)), {"app": "web"}, explore=0.9)
            bought = {"buy": {items[decision.order[0]]: 1}}
            first, second, *rest = decision.order.tolist()  # a later stage swaps the top two
            record = decision.record(
                user_id=user,
                ts=ts,
                search_id=search,
                item_ids=items,
                shown=5,
                feedback=bought,
                final_order=[second, first, *rest],
            )
            print(json.dumps(record), file=file)
    assert "0 rejected" in run_successfully(cli, "label", file.name, "--lake", lake).stderr
    # The first night's searches do replay, and are over a quarter of the sample.
    options = ("--set=evaluation.min_effective_size=20", "--set=evaluation.min_replay_rate=0.5")
    run_successfully(cli, "train", "--lake", lake, *options)
    return lake


def test_rankers_records_are_evaluated_despite_later_stage(explored_lake):
    run = RunRegistry(explored_lake).find_newest_evaluated_run()
    diagnostics = run.evaluation.diagnostics
    assert run.verdict != "unverifiable"
    assert diagnostics.replay_rate < 0.5 < diagnostics.reranked_rate
    assert run.evaluation.overlap["incumbent"].mean_weight == pytest.approx(1, abs=0.25)


def test_each_row_of_a_version_is_read_once_and_no_dead_file(explored_lake):
    def read_search_ids(run):
        examples = Examples(str(explored_lake), run.examples_version)
        return [
            s for split in SPLITS for block in examples.read_blocks(split) for s in block.search_id
        ]

    then, now = map(read_search_ids, RunRegistry(explored_lake).list_runs())
    assert len(now) == len(set(now)) == 4 * 270 + 8 * 300
    assert len(then) == len(set(then)) == 540


@pytest.mark.slow
def test_like_reproduces_a_run_or_names_its_expired_examples(cli, explored_lake, tmp_path):
    lake = shutil.copytree(explored_lake, tmp_path / "lake")
    old, new = RunRegistry(lake).list_runs()
    run_successfully(cli, "promote", new.run_id, "--lake", lake)
    run_successfully(cli, "vacuum", "--lake", lake, "--keep-days", 0)
    assert cli("train", "--lake", lake, "--like", new.run_id).stdout == f"reproduced {new.run_id}\n"
    result = cli("train", "--lake", lake, "--like", old.run_id)
    assert result.code == 2
    assert f"version {old.examples_version} of the examples" in result.stderr
    assert "`safro vacuum` expired it" in result.stderr


@pytest.mark.slow
def test_train_accepts_eight_objectives_and_unknown_production_weights(cli, tmp_path):
    names, lake = list("hgfedcba"), tmp_path / "lake"
    run_successfully(
        cli, "label", write_flat_log(tmp_path / "log.csv", names, [7]), "--lake", lake, *LEXICAL
    )
    result = run_successfully(cli, "train", "--lake", lake, "--set", f"fusion.objectives={names}")
    assert result.stdout == "not promoted: unverifiable\n"
    assert RunRegistry(lake).find_newest_evaluated_run().evaluation.guardrails == {}
    ranker = Ranker.load(lake, "latest")
    assert ranker.objectives == tuple(names)
    assert ranker.rank("q", np.ones((3, 8))).weights.sum() == pytest.approx(1)


@pytest.mark.parametrize(("sizes", "message"), [([0], "no candidates"), ([3], "at least 20")])
def test_log_that_cannot_be_trained_on_is_refused(cli, tmp_path, sizes, message):
    log = write_flat_log(tmp_path / "log.csv", ["buy", "match"], sizes, users=5)
    run_successfully(cli, "label", log, "--lake", tmp_path / "lake", *LEXICAL)
    result = cli("train", "--lake", tmp_path / "lake")
    assert result.code == 2
    assert message in result.stderr
    assert not RunRegistry(tmp_path / "lake").list_runs()


def test_logged_arms_of_shown_results_are_evaluated_by_their_propensities(cli, tmp_path):
    arms, rng = np.array([[1, 0.2], [0.2, 1], [1, -0.5]]), np.random.default_rng(0)
    with (tmp_path / "arms.jsonl").open("w") as file:
        for search, user, ts, query in generate_searches(range(8), users=240):
            weights, scores = arms[int(user[1:]) % 3], rng.random((12, 2))
            shown = scores[np.argsort(-np.log1p(scores) @ weights)[:4]].tolist()
            results = [
                {"item_id": f"i{index}", "position": index + 1, "buy": int(rng.random() < buy)}
                | {"score_buy": buy, "score_match": match}
                for index, (buy, match) in enumerate(shown)
            ]
            request = {"search_id": search, "user_id": user, "ts": ts.isoformat(), "query": query}
            logged = {"weights": weights.tolist(), "propensity": 1 / 3, "results": results}
            print(json.dumps(request | logged), file=file)
    lake = ("--lake", tmp_path / "lake")
    run_successfully(
        cli, "label", file.name, *lake, *LEXICAL, "--set", "fusion.action_space=logged"
    )
    assert cli("evaluate", *lake, "--weights", "0.2,1").code == 2  # no arm dominates
    options = ("--set", "fusion.production_weights=[1, 0.2]", "--json")
    result = run_successfully(cli, "evaluate", *lake, "--weights", "0.2,1", *options)
    change = json.loads(result.stdout)["guardrails"]["buy"]["change"]

    scores = rng.random((20_000, 12, 2))
    top = np.argsort(-np.log1p(scores) @ arms[:2].T, axis=1)[:, :4]
    production, other = np.take_along_axis(scores[..., :1], top, axis=1).mean(axis=(0, 1))
    assert change["low"] < other / production - 1 < change["high"] < -0.1
