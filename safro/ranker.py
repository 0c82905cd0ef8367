"""The Ranker: choose the fusion weights for a request, and order its candidates."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import partial
from itertools import zip_longest
from numbers import Real
from typing import NamedTuple

import numpy as np

from safro.context import Context, flatten_context
from safro.decision import Decision, Decisions
from safro.deployment import (
    Deployment,
    create_fixed_deployment,
    read_bundle_deployment,
    read_lake_deployment,
)
from safro.errors import InvalidRequestError
from safro.exploration import hash_request
from safro.features import History
from safro.fusion import rank_candidates
from safro.fusion_settings import FusionSettings
from safro.identity import normalize_user_id
from safro.lake import storage
from safro.lake.registry import Registry
from safro.scores import Scores

_CHUNK_CANDIDATES = 16_384  # per chunk of a batch, so that its arrays fit the CPU cache


class _RankedChunk(NamedTuple):
    weights: np.ndarray  # [requests, objectives]
    greedy_weights: np.ndarray  # [requests, objectives]
    propensities: np.ndarray  # [requests]
    orders: np.ndarray  # [requests, candidates]


class Ranker:
    """Thread-safe: a request sees one deployment, even during a reload."""

    def __init__(self, read_deployment: Callable[[], Deployment], seed: int | None = None) -> None:
        self._read_deployment = read_deployment
        self._deployment = read_deployment()
        self._seed = seed
        self._seeded_rng = None if seed is None else np.random.default_rng(seed)

    @classmethod
    def load(
        cls, lake: str | os.PathLike[str], model: str | None = None, *, seed: int | None = None
    ) -> Ranker:
        """Return a Ranker that follows the lake's promotions and rollouts.

        With `model` (a run id, "latest" or "production") it serves that model to every user.
        `seed` makes exploration reproducible.
        """
        return cls(partial(read_lake_deployment, Registry(os.fspath(lake)), model), seed)

    @classmethod
    def from_bundle(cls, folder: str | os.PathLike[str], *, seed: int | None = None) -> Ranker:
        """Return a Ranker for the directory that `safro bundle` wrote."""
        return cls(partial(read_bundle_deployment, storage.resolve_location(folder)), seed)

    @classmethod
    def from_weights(cls, settings: FusionSettings, *, seed: int | None = None) -> Ranker:
        """Return a Ranker for `settings.production_weights`, to explore before there is a lake."""
        return cls(partial(create_fixed_deployment, settings), seed)

    @property
    def model(self) -> str:
        """The promoted model's run id, or "production"."""
        return self._deployment.default_model

    @property
    def rollout(self) -> str | None:
        """The id of the allocation that assigns users to a canary or holdback, if there is one."""
        return _get_rollout(self._deployment)

    @property
    def objectives(self) -> tuple[str, ...]:
        """The columns of an array of `scores`, in order."""
        deployment = self._deployment
        width = len(deployment.policies[deployment.default_model].fusion.objectives)
        return deployment.score_reader.array_columns[width]

    def reload(self) -> bool:
        """Read the source again, and return whether a model or the allocation changed.

        If this raises, the previous deployment is still served.
        """
        deployment = self._read_deployment().with_layouts_of(self._deployment)
        if deployment.is_equivalent(self._deployment):
            return False
        self._deployment = deployment
        return True

    def rank(
        self,
        query: str,
        scores: Scores,
        context: Context | None = None,
        history: History | None = None,
        explore: float = 0.0,
        user_id: str | int | None = None,
        day: date | str | None = None,
    ) -> Decision:
        """Return the Decision for one request.

        `scores` maps each name to its values [candidates], or is an array [candidates, objectives].
        `user_id` selects the user's arm of a rollout, and makes exploration repeat for the same
        user, query and `day`. `day` defaults to today in UTC.
        """
        deployment = self._deployment
        _check_request(query, context)
        _check_explore(explore)
        context = flatten_context(context) if context else {}
        user = None if user_id is None else normalize_user_id(user_id)
        model = deployment.assign_model(user)
        policy = deployment.policies[model]
        table = deployment.score_reader.read_scores(scores, policy.fusion)
        terms = policy.fusion.compute_terms(table.ranked)
        history_row = policy.features.encode_history(history) if history is not None else []
        greedy = policy.choose_request_weights(query, context, history_row, terms)
        weights, order, propensity = greedy, policy.fusion.rank_terms(terms, greedy), 1.0
        if explore:
            uniforms = self._draw_uniforms([query], [user], day)[0].tolist()
            action, propensity = deployment.explorers[model].sample_action(
                greedy, order, table.ranked, terms, explore, uniforms
            )
            if action is not None:
                weights = policy.fusion.actions.weights[action]
                order = policy.fusion.rank_terms(terms, weights)
        return Decision(  # keyword arguments would add 3% to a request
            weights.copy(),
            order,
            propensity,
            model,
            policy.fusion.objectives,
            query,
            table.passed,
            context,
            greedy,
            float(explore),
            None if user is None else _get_rollout(deployment),
            None if user_id is None else str(user_id),
            table.names,
        )

    def rank_batch(
        self,
        queries: Sequence[str],
        scores: Sequence[Scores] | np.ndarray,
        contexts: Sequence[Context | None] | None = None,
        histories: Sequence[History | None] | None = None,
        explore: float = 0.0,
        user_ids: Sequence[str | int | None] | None = None,
        day: date | str | None = None,
    ) -> Decisions:
        """Return `rank` of many requests, which may differ in their number of candidates."""
        deployment, count = self._deployment, len(queries)
        if any(c is not None and len(c) != count for c in (scores, contexts, histories, user_ids)):
            raise InvalidRequestError(
                f"scores, contexts, histories and user_ids need one entry for each of the "
                f"{count} queries."
            )
        for query, context in zip_longest(queries, () if contexts is None else contexts):
            _check_request(query, context)
        _check_explore(explore)
        users = [None] * count if user_ids is None else list(map(normalize_user_id, user_ids))
        models = [deployment.assign_model(user) for user in users]
        tables = [
            deployment.score_reader.read_scores(request, deployment.policies[model].fusion).ranked
            for request, model in zip(scores, models, strict=True)
        ]
        uniforms = self._draw_uniforms(queries, users, day) if explore else None
        weights, greedy_weights = np.zeros((2, count, len(deployment.objectives)))
        propensities, orders = np.empty(count), [np.empty(0)] * count
        for model, rows in _split_batch(models, tables):
            ranked = _rank_chunk(
                deployment,
                model,
                [queries[row] for row in rows],
                np.array([tables[row] for row in rows]),
                [] if contexts is None else [contexts[row] or {} for row in rows],
                None if histories is None else [histories[row] for row in rows],
                explore,
                None if uniforms is None else uniforms[rows],
            )
            objectives = deployment.policies[model].fusion.objectives
            cells = np.ix_(rows, list(map(deployment.objectives.index, objectives)))
            weights[cells], greedy_weights[cells] = ranked.weights, ranked.greedy_weights
            propensities[rows] = ranked.propensities
            for row, order in zip(rows, ranked.orders, strict=True):
                orders[row] = order
        return Decisions(
            weights=weights,
            orders=orders,
            propensities=propensities,
            model=deployment.default_model,
            models=models,
            greedy_weights=greedy_weights,
            explore=float(explore),
            rollout=None if user_ids is None else _get_rollout(deployment),
            objectives=deployment.objectives,
            model_objectives={name: p.fusion.objectives for name, p in deployment.policies.items()},
        )

    def _draw_uniforms(
        self, queries: Sequence[str], users: Sequence[str | None], day: date | str | None
    ) -> np.ndarray:
        """Return uniform numbers [requests, 2]: hashed for a known user, otherwise random."""
        uniforms, day = np.empty((len(queries), 2)), _parse_day(day)
        if None in users:
            # Unseeded, use a new generator, so that forked workers do not share its state.
            (self._seeded_rng or np.random.default_rng()).random(out=uniforms)
        for row, user in enumerate(users):
            if user is not None:
                uniforms[row] = hash_request(self._seed, day, user, queries[row])
        return uniforms


def _rank_chunk(
    deployment: Deployment,
    model: str,
    queries: Sequence[str],
    scores: np.ndarray,
    contexts: Sequence[Context],
    histories: Sequence[History | None] | None,
    explore: float,
    uniforms: np.ndarray | None,
) -> _RankedChunk:
    """Rank requests of one model that have equally many candidates: `scores` is [b, n, m]."""
    policy = deployment.policies[model]
    terms = policy.fusion.compute_terms(scores)
    encoded_histories = None if histories is None else policy.features.encode_histories(histories)
    greedy = policy.choose_weights(queries, contexts, encoded_histories, terms)
    if uniforms is None:
        weights, propensities = greedy.copy(), np.ones(len(greedy))
    else:
        explorer = deployment.explorers[model]
        weights, propensities = explorer.sample_weights(greedy, scores, terms, explore, uniforms)
    return _RankedChunk(weights, greedy, propensities, rank_candidates(terms, weights))


def _split_batch(
    models: Sequence[str], tables: Sequence[np.ndarray]
) -> Iterator[tuple[str, list[int]]]:
    """Yield (model, row indices) for chunks of requests with one model and candidate count."""
    groups = defaultdict(list)
    for row, (model, table) in enumerate(zip(models, tables, strict=True)):
        groups[model, len(table)].append(row)
    for (model, candidate_count), rows in groups.items():
        chunk_size = _CHUNK_CANDIDATES // (candidate_count + 1) + 1
        for start in range(0, len(rows), chunk_size):
            yield model, rows[start : start + chunk_size]


def _get_rollout(deployment: Deployment) -> str | None:
    return deployment.allocation.allocation_id if deployment.allocation else None


def _check_request(query: str, context: Context | None) -> None:
    if not isinstance(query, str):
        raise InvalidRequestError("A query must be text.")
    if not (context is None or isinstance(context, (dict, Mapping))):
        raise InvalidRequestError("context must map names to values.")


def _check_explore(explore: float) -> None:
    if not (isinstance(explore, (float, Real)) and 0 <= explore <= 1):
        raise InvalidRequestError(f"explore is a probability from 0 to 1, not {explore!r}.")


def _parse_day(day: date | str | None) -> date:
    if day is None:
        return datetime.now(UTC).date()
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(day) if isinstance(day, str) else day
        if isinstance(moment, datetime):
            return (moment.astimezone(UTC) if moment.tzinfo else moment).date()
        if isinstance(moment, date):
            return moment
    raise InvalidRequestError("day must be a date, a time, or ISO 8601 text such as 2026-03-01.")
