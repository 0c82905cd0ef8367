"""The time of `Ranker.rank` against the first release's, and against torch in eager mode.

All variants take turns in one process, a few requests at a time.
"""

import importlib
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.timing import export_release
from safro import Ranker
from safro.features import ContextField, Features, FeatureSpec
from safro.history import HISTORY_FEATURES
from safro_cli.simulator.world import DEVICES, World
from training.context import TrainingContext
from training.data.profile import DataProfile
from training.models.encoder import QueryEncoder
from training.models.export import export_bundle
from training.models.policy import DiscreteActor, PolicyNetwork
from training.settings import RunSettings

FIRST_RELEASE = "f49ef8f"
CANDIDATE_COUNT, REQUEST_COUNT, TURN_REQUEST_COUNT, ROUND_COUNT = 200, 500, 25, 7


def create_untrained_policy() -> tuple[PolicyNetwork, TrainingContext]:
    """Return a network for the simulator's features, which is as fast as a trained one."""
    objective_count = len(World.fusion.objectives)
    spec = FeatureSpec(
        context=(
            ContextField(name="age_days", numeric=True, categories=()),
            ContextField(name="device", numeric=False, categories=tuple(DEVICES)),
        ),
        term_bounds=[(-1, 5)] * objective_count,
    )
    column_count = len(Features(spec, World.fusion.objectives).columns)
    profile = DataProfile.model_construct(
        features=spec,
        number_means=[0.0] * column_count,
        number_scales=[1.0] * column_count,
        query_words=True,
        top_k=10,
        relevance="relevance",
        relevance_threshold=0.2,
    )
    context = TrainingContext(None, RunSettings(fusion=World.fusion), profile, 0)
    return PolicyNetwork(QueryEncoder(context.profile), DiscreteActor(context)).eval(), context


def extract_bundle(format_version: int, directory: str) -> str:
    """Return the location of a bundle that the release of `format_version` trained."""
    archive = Path(__file__).parents[1] / f"tests/fixtures/format_{format_version}.tar.xz"
    with tarfile.open(archive) as files:
        files.extractall(directory)
    return f"{directory}/bundle"


def load_first_ranker(bundle: str) -> Any:
    """Return a Ranker of FIRST_RELEASE, whose modules are imported beside this checkout's."""
    path = [export_release(FIRST_RELEASE).name, *sys.path]
    with patch.dict(sys.modules), patch.object(sys, "path", path):
        for name in [name for name in sys.modules if name.partition(".")[0] == "safro"]:
            del sys.modules[name]
        return importlib.import_module("safro.ranker").Ranker.from_bundle(bundle)


def measure_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    network, training_context = create_untrained_policy()
    with tempfile.TemporaryDirectory() as directory:
        export_bundle(network, training_context, "benchmark").write(directory)
        ranker, first_bundle = Ranker.from_bundle(directory), extract_bundle(1, directory)
        old_model_ranker = Ranker.from_bundle(first_bundle)
        first_ranker = load_first_ranker(first_bundle)
    sample = World(candidates=CANDIDATE_COUNT).sample_requests(REQUEST_COUNT, seed=0)
    histories = [dict.fromkeys(HISTORY_FEATURES, float(n % 9)) for n in range(REQUEST_COUNT)]
    columns = (sample.queries, sample.scores, sample.contexts, histories)
    requests = list(zip(*columns, strict=True))

    @torch.inference_mode()
    def rank_eagerly(query: str, scores: np.ndarray, context: dict, history: dict) -> np.ndarray:
        features, terms = training_context.features, training_context.fusion.compute_terms(scores)
        dense_features = features.encode_dense_features(
            features.encode_histories([history]), [context], terms[None]
        )
        weights = network(
            torch.from_numpy(features.encode_queries([query])), torch.from_numpy(dense_features)
        )
        return (torch.from_numpy(terms) @ weights[0]).argsort(descending=True, stable=True).numpy()

    for request, batch_order in zip(requests, ranker.rank_batch(*columns).orders, strict=True):
        assert (first_ranker.rank(*request).order == old_model_ranker.rank(*request).order).all()
        assert (ranker.rank(*request).order == batch_order).all()
        assert (rank_eagerly(*request) == batch_order).all()
    variants: dict[str, Callable[..., Any]] = {
        f"{FIRST_RELEASE}, with its model": first_ranker.rank,
        "rank, with that model": old_model_ranker.rank,
        "rank": ranker.rank,
        "rank with explore and user_id": partial(ranker.rank, explore=0.1, user_id="u1"),
        "torch in eager mode": rank_eagerly,
    }
    seconds = defaultdict(list)
    for _ in range(ROUND_COUNT):
        for start in range(0, REQUEST_COUNT, TURN_REQUEST_COUNT):
            turn = requests[start : start + TURN_REQUEST_COUNT]
            for name, rank in variants.items():
                seconds[name] += [measure_seconds(rank, *request) for request in turn]
        seconds["rank_batch"].append(measure_seconds(ranker.rank_batch, *columns) / REQUEST_COUNT)
    baseline, *_ = medians = [np.median(values) for values in seconds.values()]
    for name, median in zip(seconds, medians, strict=True):
        print(f"{name}: median {median * 1e6:.0f} us, {median / baseline:.2f} of the first")


if __name__ == "__main__":
    main()
