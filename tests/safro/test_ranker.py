import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safro import Histories, Ranker
from safro.errors import (
    CorruptFileError,
    InputError,
    InvalidRequestError,
    ModelNotFoundError,
)
from safro.exploration import RelevanceConstraint
from safro.history import HISTORY_FEATURES
from safro.lake.delta_files import list_data_files
from safro.lake.manifest import Manifest
from tests.support.bundles import GRID, SHOP, create_lake, set_served

SCORES = np.random.default_rng(0).random((30, 4)).round(1)  # with zeros, ones and ties
VALUES = st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["beta", "?"])
REQUESTS = st.tuples(
    st.text(max_size=100),
    st.integers(0, 30).map(lambda count: SCORES[:count]),
    st.none() | st.dictionaries(st.sampled_from(["app.version", "age_days", "unknown"]), VALUES),
    st.none() | st.dictionaries(st.sampled_from(HISTORY_FEATURES), st.none() | st.floats(0, 1e9)),
    st.integers(1, 50),
)


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    relevance = RelevanceConstraint(objective="relevance", threshold=0.3, top_k=4)
    lake = create_lake(tmp_path_factory.mktemp("lake"), relevance=relevance)
    set_served(lake, "first", canary="second", holdback_share=0.3)
    return Ranker.load(lake)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@given(st.lists(REQUESTS, min_size=1, max_size=6), st.sampled_from([0, 0.5]))
def test_batch_equals_single_requests(ranker, requests, explore):
    *columns, user_ids = zip(*requests, strict=True)
    batch = ranker.rank_batch(*columns, explore, user_ids, "2026-03-01")
    for row, (*request, user_id) in enumerate(requests):
        decision = ranker.rank(*request, explore, user_id, "2026-03-01")
        assert sorted(decision.order) == list(range(len(request[1])))
        assert decision.order.tolist() == batch.orders[row].tolist()
        assert decision.weights.tolist() == batch.weights[row].tolist()
        assert decision.greedy_weights.tolist() == batch.greedy_weights[row].tolist()
        assert decision.propensity == pytest.approx(batch.propensities[row])
        assert (decision.model, decision.rollout) == (batch.models[row], batch.rollout)


def test_weights_ignore_candidate_order(ranker):
    for query in ("funny kitten", "guitar tutorial", "无人机官网"):
        forward, backward = ranker.rank(query, SCORES), ranker.rank(query, SCORES[::-1])
        assert forward.weights.tolist() == backward.weights.tolist()


@pytest.mark.parametrize("source", ["lake", "bundle"])
def test_format_1_model_ranks_as_released(format_1, source):
    ranker = (Ranker.load if source == "lake" else Ranker.from_bundle)(format_1 / source)
    for expected in json.loads((format_1 / "decisions.json").read_text()):
        decision = ranker.rank(**expected["request"])
        assert decision.weights.tolist() == expected["weights"]
        assert decision.order.tolist() == expected["order"]
    batch = ranker.rank_batch(["q"] * 50, [SCORES] * 50, explore=1)
    assert batch.propensities == pytest.approx(1 / 84)


@pytest.mark.parametrize(
    "arguments",
    [
        {"scores": SCORES[:, :3]},
        {"scores": SCORES[0]},
        {"scores": [[1, 1, 1, 1], [1]]},
        {"history": {"searches_7": "many"}},
        {"context": ["ios"]},
        {"query": None},
        {"day": "yesterday", "explore": 0.1},
    ],
)
def test_malformed_request_is_refused(ranker, arguments):
    with pytest.raises(InvalidRequestError, match=next(iter(arguments))):
        ranker.rank(**{"query": "q", "scores": SCORES, **arguments})


def test_serving_disables_telemetry_and_imports_neither_spark_nor_torch(format_1):
    script = (
        "import os, sys; from safro import Histories, Ranker; lake = sys.argv[1]\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)\n"
        "history = next(iter(Histories.load(lake).values()))\n"
        "Ranker.load(lake).rank('q', [[1, 2, 3, 4]], history=history)\n"
        "print({'torch', 'pyspark', 'training', 'etl', 'safro_cli'} & set(sys.modules))"
    )
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", script, format_1 / "lake"]
    assert subprocess.check_output(command, env=environment) == b"1 False\nset()\n"


def test_histories_equal_published_table(format_1):
    import pyarrow.parquet as pq

    lake = str(format_1 / "lake")
    files = list_data_files(f"{lake}/history", Manifest.read(lake).tables["history"])
    rows = [row for file in files for row in pq.ParquetFile(file.location).read().to_pylist()]
    histories = Histories.load(lake)
    assert (len(histories), histories.get("a new user")) == (len(rows), None)
    for row in rows:
        expected = {name: row[name] for name in HISTORY_FEATURES}
        assert histories[row["user_id"]] == pytest.approx(expected)


def test_histories_match_numeric_user_ids():
    histories = Histories(["101"], np.ones((1, len(HISTORY_FEATURES))))
    assert histories[101] == histories[101.0] == histories["101"]


def test_production_weights_are_served_until_promotion(lake):
    decision = Ranker.load(lake).rank("q", SCORES, user_id="u1")
    assert tuple(decision.weights) == SHOP.production_weights
    assert (decision.model, decision.rollout, decision.propensity) == ("production", None, 1)


def test_unknown_production_weights_are_refused(tmp_path):
    lake = create_lake(tmp_path, GRID.model_copy(update={"production_weights": ()}))
    with pytest.raises(ModelNotFoundError):
        Ranker.load(lake)


@pytest.mark.parametrize(
    ("served", "expected_shares"),
    [
        ({"canary": "first"}, {"production": 0.7, "first": 0.3}),
        (
            {"promoted": "first", "canary": "second", "holdback_share": 0.2},
            {"production": 0.2, "second": 0.24, "first": 0.56},
        ),
    ],
)
def test_users_get_their_assigned_model(lake, served, expected_shares):
    allocation, ranker = set_served(lake, **served), Ranker.load(lake)
    expected = {m: Ranker.load(lake, m).rank("q", SCORES).weights for m in expected_shares}
    decisions = [ranker.rank("q", SCORES, user_id=f"u{index}") for index in range(1000)]
    for decision in decisions:
        assert decision.model == allocation.assign_model(decision.user_id)
        assert decision.rollout == allocation.allocation_id
        assert (decision.weights == expected[decision.model]).all()
    shares = {model: n / 1000 for model, n in Counter(d.model for d in decisions).items()}
    assert shares == pytest.approx(expected_shares, abs=0.05)
    for user_id in (None, "anonymous"):
        decision = ranker.rank("q", SCORES, user_id=user_id)
        assert (decision.model, decision.rollout) == (allocation.default_model, None)


def test_manifest_does_not_change_the_recorded_production_weights(lake):
    set_served(lake, "first", holdback_share=1)
    edit_json(lake / "manifest.json", settings={"fusion": {"objectives": ["bm25", "click"]}})
    decision = Ranker.load(lake).rank("q", SCORES, user_id="u1")
    assert (decision.model, tuple(decision.weights)) == ("production", SHOP.production_weights)


def test_named_model_ignores_allocation(lake):
    set_served(lake, canary="first", canary_share=1)
    decision = Ranker.load(lake, "second").rank("q", SCORES, user_id="u1")
    assert (decision.model, decision.rollout) == ("second", None)


def test_reload_reports_allocation_change(lake):
    ranker = Ranker.load(lake)
    for canary_share in (0.1, 0.5):
        allocation = set_served(lake, canary="first", canary_share=canary_share)
        assert (ranker.reload(), ranker.reload()) == (True, False)
        assert ranker.rollout == allocation.allocation_id


def test_threads_see_one_model_per_request_during_reloads(lake):
    ranker = Ranker.load(lake)
    expected = {m: Ranker.load(lake, m).rank("q", SCORES).order for m in ("production", "first")}
    assert expected["production"].tolist() != expected["first"].tolist()

    def rank_requests():
        return [ranker.rank("q", SCORES) for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        decisions = []
        for promoted in ["first", None] * 4:
            futures = [pool.submit(rank_requests) for _ in range(4)]
            set_served(lake, promoted)
            assert ranker.reload()
            decisions += [decision for future in futures for decision in future.result()]
            decisions.append(ranker.rank("q", SCORES))
    assert {decision.model for decision in decisions} == set(expected)
    assert all((decision.order == expected[decision.model]).all() for decision in decisions)


@pytest.mark.parametrize("served", [{"promoted": "first"}, {"canary": "first"}])
@pytest.mark.parametrize(
    "damage_bundle",
    [
        lambda directory: (directory / "policy.onnx").write_bytes(b"truncated"),
        lambda directory: (directory / "policy.onnx").unlink(),
        lambda directory: (directory / "manifest.json").write_text("{"),
        lambda directory: edit_json(directory / "manifest.json", features={}),
        lambda directory: edit_json(directory / "manifest.json", format_version=99),
    ],
)
def test_damaged_bundle_leaves_old_model_serving(lake, served, damage_bundle):
    ranker = Ranker.load(lake)
    set_served(lake, **served)
    damage_bundle(lake / "models/first/bundle")
    with pytest.raises(InputError):
        ranker.reload()
    assert (ranker.rank("q", SCORES).model, ranker.rollout) == ("production", None)


def test_model_without_checksum_is_not_served_as_production_weights(lake):
    edit_json(lake / "models/first/bundle/manifest.json", sha256=None)
    with pytest.raises(CorruptFileError):
        Ranker.from_bundle(lake / "models/first/bundle")


@pytest.mark.parametrize("model", ["absent", "../first"])
def test_unknown_model_is_refused(lake, model):
    with pytest.raises(InputError, match=model):
        Ranker.load(lake, model)
