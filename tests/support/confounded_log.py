"""A simulated log that misleads a reward model. Its propensities are correct."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from safro import Decisions
from safro.exploration import Explorer
from safro.fusion import Fusion, rank_candidates
from safro_cli.simulator.base import Requests
from safro_cli.simulator.sessions import Round, simulate_sessions
from safro_cli.simulator.world import World

_CLICK_WEIGHTS, _RELEVANCE_WEIGHTS = (0.7, 0.1, 0.1, 0.1), (0.1, 0.1, 0.1, 0.7)


class ConfoundedWorld(World):
    """The satisfaction bias changes from search to search, so no logged feature explains it."""

    def create_requests(self, *arguments: Any) -> Requests:
        requests, rng = super().create_requests(*arguments), arguments[-1]
        noise = rng.normal(0, 2, len(requests.user))
        return replace(requests, satisfaction_bias=requests.satisfaction_bias + noise)


def choose_confounded_weights(requests: Requests) -> np.ndarray:
    """Return greedy weights [b, m] that favour clicks wherever the hidden bias is positive."""
    return np.where(requests.satisfaction_bias[:, None] > 0, _CLICK_WEIGHTS, _RELEVANCE_WEIGHTS)


def simulate_confounded_sessions(users: int, days: int, explore: float) -> Iterator[Round]:
    """Yield rounds in which click-heavy lists and satisfied users occur together."""
    rng, fusion = np.random.default_rng(0), Fusion(World.fusion)
    explorer = Explorer(fusion)

    def serve_requests(requests: Requests) -> Decisions:
        terms, greedy = fusion.compute_terms(requests.scores), choose_confounded_weights(requests)
        weights, propensities = explorer.sample_weights(
            greedy, requests.scores, terms, explore, rng.random((len(greedy), 2))
        )
        return Decisions(weights, list(rank_candidates(terms, weights)), propensities, "")

    return simulate_sessions(ConfoundedWorld(), serve_requests, users, days, seed=0)
