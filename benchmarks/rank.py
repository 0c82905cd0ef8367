"""CPU time of `Ranker.rank` against the torch policy in eager mode, and of its variants."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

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

CANDIDATE_COUNT, REQUEST_COUNT, ROUND_COUNT = 200, 500, 7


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


def measure_cpu_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.thread_time()
    function(*arguments)
    return time.thread_time() - start


def main() -> None:
    torch.set_num_threads(1)
    network, training_context = create_untrained_policy()
    with tempfile.TemporaryDirectory() as directory:
        export_bundle(network, training_context, "benchmark").write(directory)
        ranker = Ranker.from_bundle(directory)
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

    variants: dict[str, Callable[[], Any]] = {
        "torch in eager mode": lambda: [rank_eagerly(*request) for request in requests],
        "rank": lambda: [ranker.rank(*request).order for request in requests],
        "rank_batch": lambda: ranker.rank_batch(*columns).orders,
    }
    expected, *others = (np.array(run_variant()) for run_variant in variants.values())
    assert all((actual == expected).all() for actual in others)
    variants["rank with explore and user_id"] = lambda: [
        ranker.rank(*request, explore=0.1, user_id="u1") for request in requests
    ]
    rounds = [list(map(measure_cpu_seconds, variants.values())) for _ in range(ROUND_COUNT)]
    for name, seconds in zip(variants, np.median(rounds, axis=0), strict=True):
        print(f"{name}: {seconds / REQUEST_COUNT * 1e6:.0f} us per request")
    seconds = [measure_cpu_seconds(ranker.rank, *request) for request in requests * ROUND_COUNT]
    print(f"rank, 99th percentile: {np.quantile(seconds, 0.99) * 1e6:.0f} us")


if __name__ == "__main__":
    main()
