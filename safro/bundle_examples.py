"""Synthetic requests with their expected results, for testing a port to another language."""

from datetime import date, timedelta
from typing import Any

import numpy as np
from pydantic import BaseModel

from safro.bundle import Bundle
from safro.deployment import Deployment
from safro.features import FeatureSpec
from safro.ranker import Ranker

EXAMPLES_FILE = "examples.json"
_QUERIES = (
    "sourdough tutorial",
    "  Funny\u00a0 CAT\tclip ",
    "红烧肉教程",
    "ＷＩＤＥ ﬁlm 🎬",
    "İstanbul ΟΔΟΣ",
    "",
    "a very long query " * 6,
)
_CANDIDATE_COUNTS = (12, 1, 3, 30, 5)
_EXAMPLE_COUNT = 24
_MAX_USER_TRIALS = 10_000


class ExpectedDecision(BaseModel):
    """The result of an example's request when it also has these three arguments."""

    user_id: str
    day: date
    explore: float
    model: str
    rollout: str | None
    weights: list[float]
    order: list[int]
    propensity: float


class BundleExample(BaseModel):
    """A request, the graph's inputs (None without a graph), and the result with no user id."""

    query: str
    context: dict[str, Any]
    history: dict[str, int] | None
    scores: list[list[float]]  # a column for each of the top manifest's fusion.objectives
    named_scores: dict[str, list[float]]  # those, and any that only another arm reads
    characters: list[int] | None = None
    numbers: list[float | None] | None = None
    weights: list[float]
    order: list[int]
    with_user: ExpectedDecision


def build_examples(deployment: Deployment) -> list[BundleExample]:
    """Return examples that cover every arm, ties, zeros, and missing or unseen features."""
    ranker, rng, examples = Ranker(lambda: deployment), np.random.default_rng(0), []
    policy, models = deployment.policies[deployment.default_model], list(deployment.policies)
    spec = policy.features.spec
    for index in range(_EXAMPLE_COUNT):
        query, context = _QUERIES[index % len(_QUERIES)], _create_context(spec, index)
        scores = _create_scores(deployment, _CANDIDATE_COUNTS[index % len(_CANDIDATE_COUNTS)], rng)
        history = {name: int(rng.integers(8)) for name in spec.history} if index % 2 else None
        user_id = _find_user(deployment, models[index % len(models)], index)
        day = date(2025, 1, 1) + timedelta(days=index)
        greedy = ranker.rank(query, scores, context, history)
        explored = ranker.rank(query, scores, context, history, 0.5, user_id, day)
        example = BundleExample(
            query=query,
            context=context,
            history=history,
            scores=greedy.scores[:, : len(greedy.objectives)].tolist(),
            named_scores=scores,
            weights=greedy.weights.tolist(),
            order=greedy.order.tolist(),
            with_user=ExpectedDecision(
                user_id=user_id,
                day=day,
                explore=explored.explore,
                model=explored.model,
                rollout=explored.rollout,
                weights=explored.weights.tolist(),
                order=explored.order.tolist(),
                propensity=explored.propensity,
            ),
        )
        if isinstance(policy, Bundle):
            histories = policy.features.encode_histories([history])
            terms = policy.fusion.compute_terms(np.array([example.scores]))
            inputs = policy.encode_inputs([query], [context], histories, terms)
            example.characters = inputs["characters"][0].tolist()
            example.numbers = [None if np.isnan(x) else x for x in inputs["numbers"][0].tolist()]
        examples.append(example)
    return examples


def _create_scores(
    deployment: Deployment, candidate_count: int, rng: np.random.Generator
) -> dict[str, list[float]]:
    scores = rng.random((candidate_count, len(deployment.objectives))).round(3)
    scores[rng.random(scores.shape) < 0.05] = 0
    scores[-1] = scores[0]  # a tie
    return {
        name: (column * _get_max_score(deployment, name)).tolist()
        for name, column in zip(deployment.objectives, scores.T, strict=True)
    }


def _get_max_score(deployment: Deployment, name: str) -> float:
    """Return a bound under which the score stays valid once any arm has scaled it."""
    scales = (policy.fusion.settings.scales.get(name, 0) for policy in deployment.policies.values())
    return 0.999 / max(0.999, *scales)


def _find_user(deployment: Deployment, model: str, index: int) -> str:
    user_ids = (f"user-{index}-{trial}" for trial in range(_MAX_USER_TRIALS))
    return next((u for u in user_ids if deployment.assign_model(u) == model), f"user-{index}")


def _create_context(spec: FeatureSpec, index: int) -> dict[str, Any]:
    context = {}
    for field in spec.context:
        values = [*field.categories[:4], *([12.5, "300"] if field.numeric else []), "unseen", None]
        context[field.name] = values[index % len(values)]
    return context
