"""Searching for the transforms, and the order of the objectives, that replay a log.

A formula is scored on pairs of candidates whose logged order is known, which is much cheaper than
ranking. The search is best-first, and exhaustive for up to 4 objectives.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple, get_args

import numpy as np

from safro.fusion import Fusion
from safro.fusion_settings import FusionSettings, Transform
from safro.lake.example_records import FormulaSuggestion
from safro.replay import replay_orders

_TRANSFORMS: tuple[Transform, ...] = get_args(Transform)
_MAX_FORMULAS = 12_000  # 4 objectives have 4! * 4**4 = 6,144
_MAX_PAIRS = 2000
_PAIR_DEPTH = 20  # pairs are taken from this many top candidates of each request
_FINALIST_COUNT = 5
_MAX_INVALID_SHARE = 0.01  # of an objective's scores, for a transform to be considered


class LoggedOrders(NamedTuple):
    """b requests with n candidates each."""

    scores: np.ndarray  # [b, n, m], finite
    weights: np.ndarray  # [b, m], NaN if unknown
    positions: np.ndarray  # [b, n], 0 if not shown


class _Formula(NamedTuple):
    """By column of the scores: the index of its transform, and the index of its weight."""

    transforms: tuple[int, ...]
    weight_indices: tuple[int, ...]


def compute_replay_rate(groups: Sequence[LoggedOrders], settings: FusionSettings) -> float | None:
    """Return the share of requests that replay, or None if none can be tested.

    A request is not tested if a shown score is invalid. Other invalid candidates are ignored.
    """
    fusion, tested_count, replayed_count = Fusion(settings), 0, 0
    for scores, weights, positions in groups:
        is_valid = fusion.find_valid_scores(scores).all(axis=2)
        keep = (is_valid | (positions == 0)).all(axis=1)
        # A copy of the last shown result, which is not shown itself, cannot be out of order.
        last_shown = scores[np.arange(len(scores)), positions.argmax(axis=1), None]
        terms = fusion.compute_terms(np.where(is_valid[..., None], scores, last_shown)[keep])
        result = replay_orders(terms, weights[keep], positions[keep])
        tested_count += int(result.is_testable.sum())
        replayed_count += int(result.is_replayed.sum())
    return replayed_count / tested_count if tested_count else None


def search_formula(
    groups: Sequence[LoggedOrders], settings: FusionSettings
) -> FormulaSuggestion | None:
    """Return the best formula among those tried, or None if no request has known weights.

    Among equally good formulas, one with fewer changes to `settings` is preferred.
    """
    pairs, weights = _sample_pairs(groups)
    if not len(pairs):
        return None
    differences, allowed = _compute_term_differences(pairs, settings)
    count = len(settings.objectives)
    configured = [_TRANSFORMS.index(settings.get_transform(name)) for name in settings.objectives]
    start = _Formula(
        tuple(t if t in ts else ts[-1] for t, ts in zip(configured, allowed, strict=True)),
        tuple(range(count)),
    )

    def rate_formula(formula: _Formula) -> tuple[int, int, _Formula]:
        terms = differences[np.arange(count), formula.transforms]
        with np.errstate(invalid="ignore"):  # NaN is a tie between two infinite terms
            margins = np.einsum("mp,mp->p", terms, weights[list(formula.weight_indices)])
        changes = zip(sum(formula, ()), sum(start, ()), strict=True)
        return int((margins < 0).sum()), sum(a != b for a, b in changes), formula

    # Most formulas use one transform throughout, so those are starting points too.
    uniform = [
        start._replace(transforms=(t,) * count) for t in set.intersection(*map(set, allowed))
    ]
    rated = {formula: rate_formula(formula) for formula in (start, *uniform)}
    frontier = sorted(rated.values())
    while frontier and len(rated) < _MAX_FORMULAS:
        violation_count, _, formula = heapq.heappop(frontier)
        if violation_count == 0:
            break
        for neighbour in _iter_neighbours(formula, allowed):
            if neighbour not in rated:
                rated[neighbour] = rate_formula(neighbour)
                heapq.heappush(frontier, rated[neighbour])
    finalists = heapq.nsmallest(_FINALIST_COUNT, rated.values())
    suggestions = [_verify_formula(formula, groups, settings) for *_, formula in finalists]
    return max(suggestions, key=lambda suggestion: suggestion.replay_rate)


def _sample_pairs(groups: Sequence[LoggedOrders]) -> tuple[np.ndarray, np.ndarray]:
    """Return scores [p, 2, m] of a shown result and one ranked below it, and weights [m, p]."""
    pair_parts, weight_parts = [], []
    for scores, weights, positions in groups:
        order = np.where(positions > 0, positions, np.inf).argsort(axis=1, kind="stable")
        shown_counts = (positions > 0).sum(axis=1) * np.isfinite(weights).all(axis=1)
        lower_ranks = np.arange(1, min(positions.shape[1], _PAIR_DEPTH))
        requests = np.flatnonzero(shown_counts)[:, None]
        upper = order[requests, np.minimum(lower_ranks, shown_counts[requests]) - 1]
        pair_scores = [scores[requests, upper], scores[requests, order[requests, lower_ranks]]]
        pair_parts.append(np.stack(pair_scores, axis=2).reshape(-1, 2, scores.shape[2]))
        weight_parts.append(np.repeat(weights[requests[:, 0]], len(lower_ranks), axis=0))
    pairs, weights = np.concatenate(pair_parts), np.concatenate(weight_parts)
    sample = np.random.default_rng(0).permutation(len(pairs))[:_MAX_PAIRS]
    return pairs[sample], np.ascontiguousarray(weights[sample].T)


def _compute_term_differences(
    pairs: np.ndarray, settings: FusionSettings
) -> tuple[np.ndarray, list[list[int]]]:
    """Return upper minus lower terms [m, transforms, p], and each objective's usable transforms."""
    differences, is_allowed = [], []
    for transform in _TRANSFORMS:
        transforms = dict.fromkeys(settings.objectives, transform)
        fusion = Fusion(settings.model_copy(update={"transforms": transforms}))
        is_valid = fusion.find_valid_scores(pairs)
        terms = np.where(is_valid, fusion.compute_terms(np.where(is_valid, pairs, 0)), np.nan)
        with np.errstate(invalid="ignore"):
            differences.append((terms[:, 0] - terms[:, 1]).T)
        is_allowed.append((~is_valid).mean(axis=(0, 1)) <= _MAX_INVALID_SHARE)
    allowed = [np.flatnonzero(column).tolist() for column in np.transpose(is_allowed)]
    return np.stack(differences, axis=1), allowed


def _iter_neighbours(formula: _Formula, allowed: list[list[int]]) -> Iterator[_Formula]:
    """Yield the formulas that differ in one transform, or in a swap of two weights."""
    transforms, weight_indices = formula
    for column, options in enumerate(allowed):
        for transform in options:
            changed = (*transforms[:column], transform, *transforms[column + 1 :])
            yield _Formula(changed, weight_indices)
    for first, second in combinations(range(len(transforms)), 2):
        swapped = list(weight_indices)
        swapped[first], swapped[second] = swapped[second], swapped[first]
        yield _Formula(transforms, tuple(swapped))


def _verify_formula(
    formula: _Formula, groups: Sequence[LoggedOrders], settings: FusionSettings
) -> FormulaSuggestion:
    """Return `formula` as settings, with its rate in the full replay test."""
    columns = np.argsort(formula.weight_indices)
    transforms = {settings.objectives[c]: _TRANSFORMS[formula.transforms[c]] for c in columns}
    objectives = tuple(transforms)
    rate = compute_replay_rate(
        [group._replace(scores=group.scores[..., columns]) for group in groups],
        settings.model_copy(update={"objectives": objectives, "transforms": transforms}),
    )
    return FormulaSuggestion(
        objectives=objectives, transforms=dict(transforms), replay_rate=rate or 0
    )
