"""What the peers read: a request's words and context, and a summary of a list's scores."""

from typing import NamedTuple

import numpy as np

from safro_cli.simulator.base import Requests
from training.context import TrainingContext, compute_discounts, gather_by_ranking
from training.data.examples import SPLITS
from training.data.profiling import normalize_scores
from training.evaluation.axes import SATISFACTION


class LoggedSearches(NamedTuple):
    tokens: list[list[str]]
    list_features: np.ndarray  # [b, m], of the shown list
    targets: np.ndarray
    propensities: np.ndarray
    is_validation: np.ndarray


class RankedRequests(NamedTuple):
    tokens: list[list[str]]
    list_features: np.ndarray  # [b, actions, m]


def read_searches(context: TrainingContext) -> LoggedSearches:
    """Return the searches of every split. SaFRO itself fits only the training split."""
    tokens, parts = [], []
    for split in SPLITS:
        for block in context.examples.read_blocks(split):
            shown = context.get_logged_ranking(block, context.fusion.compute_terms(block.scores))
            tokens += map(_list_tokens, block.query, block.contexts, strict=True)
            features = _summarize_lists(context, block.scores, shown[:, None])[:, 0]
            targets = context.get_outcomes(block)[:, SATISFACTION]
            is_validation = np.full(len(block), split == "validation")
            parts.append((features, targets, block.propensity, is_validation))
    return LoggedSearches(tokens, *map(np.concatenate, zip(*parts, strict=True)))


def rank_requests(context: TrainingContext, requests: Requests) -> RankedRequests:
    """Return the features of the list that each action gives each request."""
    terms = context.fusion.compute_terms(requests.scores)
    lists = context.rank_top_k(terms, context.fusion.actions.weights)
    tokens = list(map(_list_tokens, requests.queries, requests.contexts, strict=True))
    return RankedRequests(tokens, _summarize_lists(context, requests.scores, lists))


def _summarize_lists(context: TrainingContext, scores: np.ndarray, lists: np.ndarray) -> np.ndarray:
    """Return [b, a, m]: the position-discounted mean of each standardized score."""
    profile, discounts = context.profile, compute_discounts(lists.shape[2])
    scores = normalize_scores(scores, np.array(profile.score_knees))
    scores = ((scores - profile.score_means) / profile.score_scales).astype(np.float32)
    return discounts / discounts.sum() @ gather_by_ranking(scores, lists)


def _list_tokens(query: str, context: dict) -> list[str]:
    """Return the query's words, the bigrams of Chinese words, and the categorical context."""
    tokens = [f"{name}={context[name]}" for name in ("device", "plan") if name in context]
    for word in query.split():
        tokens += [word] if word.isascii() else [word[i : i + 2] for i in range(len(word) - 1)]
    return tokens
