"""Serving simulated requests with a Ranker."""

from collections.abc import Sequence
from datetime import timedelta

import numpy as np

from safro import Decisions, Ranker
from safro.fusion_settings import FusionSettings
from safro.scores import Scores
from safro_cli.simulator.base import Requests
from safro_cli.simulator.log import START, format_user_id
from safro_cli.simulator.sessions import Serve
from safro_cli.simulator.world import World


def served_by(ranker: Ranker, explore: float = 0.0, score_names: tuple[str, ...] = ()) -> Serve:
    """Return a function that ranks requests. It passes no history, so every user is new.

    During a rollout it passes the user ids, which assign each user to a model. `score_names` are
    the simulator's objectives, if they may differ from `ranker`'s.
    """

    def serve_requests(requests: Requests) -> Decisions:
        user_ids = list(map(format_user_id, requests.user.tolist())) if ranker.rollout else None
        scores: Sequence[Scores] | np.ndarray = requests.scores
        if score_names and score_names != ranker.objectives:
            scores = [dict(zip(score_names, table.T, strict=True)) for table in requests.scores]
        return ranker.rank_batch(
            requests.queries,
            scores,
            requests.contexts,
            explore=explore,
            user_ids=user_ids,
            day=START + timedelta(days=requests.day),
        )

    return serve_requests


def create_fixed_policy(
    weights: Sequence[float] | None = None,
    explore: float = 0.0,
    seed: int = 0,
    fusion: FusionSettings = World.fusion,
) -> Serve:
    """Return a function that serves `weights`, by default the production weights of `fusion`."""
    if weights is not None:
        fusion = fusion.model_copy(update={"production_weights": tuple(weights)})
    return served_by(Ranker.from_weights(fusion, seed=seed), explore)


def create_ab_policy(
    control: Serve, treatment: Serve, is_treated: np.ndarray, from_day: int = 0
) -> Serve:
    """Return a function that serves an A/B test. `is_treated` has a flag for each user."""

    def serve_arms(requests: Requests) -> Decisions:
        old, new = control(requests), treatment(requests)
        uses_new = is_treated[requests.user] & (requests.day >= from_day)
        return old._replace(
            weights=np.where(uses_new[:, None], new.weights, old.weights),
            orders=list(np.where(uses_new[:, None], new.orders, old.orders)),
            propensities=np.where(uses_new, new.propensities, old.propensities),
        )

    return serve_arms
