"""Resampled logs of a simulated lake's held-out users, for policies whose true effect is known.

A new log draws users with replacement, then each search's action, feedback and satisfied state.
A search keeps its real label for the state that it was in, and takes the label for the other state
from another search of the same user. The policies and the models stay fixed.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from safro.bundle import Policy
from safro.fusion import rank_candidates
from safro_cli.simulator.base import BaseWorld, Requests
from safro_cli.simulator.log import format_search_ids
from safro_cli.simulator.sessions import Round
from training.algorithms.reward_model import RewardModel
from training.context import TrainingContext
from training.data.examples import Block, Split
from training.evaluation.axes import (
    CHALLENGER,
    FIRST_METRIC,
    INCUMBENT,
    PRODUCTION_POLICY,
    SATISFACTION,
)
from training.evaluation.evaluate import create_fixed_weights
from training.evaluation.ranked_batch import RankedBatch
from training.evaluation.samples import (
    LoggedActions,
    OffPolicySamples,
    PolicyChoices,
    build_choices,
    compute_importance,
    concatenate_columns,
    select_rows,
)

EXPLORE = 0.2
_GREEDY_SAMPLING_RATE = 0.25  # unexplored searches are subsampled, as they are in a large log
_ARRAY_FIELDS = [f.name for f in fields(Requests) if f.name not in ("queries", "contexts", "day")]

ChooseWeights = Callable[[Requests], np.ndarray]


@dataclass(frozen=True)
class Challenger:
    choices: PolicyChoices
    true_values: np.ndarray  # [b, policies, targets]; of the outcomes, only satisfaction is set

    @cached_property
    def true_gain(self) -> float:
        """In the label, over the incumbent."""
        means = self.true_values[..., SATISFACTION].mean(axis=0)
        return float(means[CHALLENGER] - means[INCUMBENT])

    @cached_property
    def true_changes(self) -> np.ndarray:
        """[metrics], relative to the production weights."""
        means = self.true_values[..., FIRST_METRIC:].mean(axis=0)
        return means[CHALLENGER] / means[PRODUCTION_POLICY] - 1


class LoggingPolicy(NamedTuple):
    """Its options are the actions, and then its greedy weights."""

    greedy_weights: np.ndarray  # [b, m]
    probabilities: np.ndarray  # [b, options]
    lists: np.ndarray  # [b, options, k]
    predicted: np.ndarray  # [b, options, targets]


class ResampledLog(NamedTuple):
    rows: np.ndarray  # indices into the population
    logged: LoggedActions

    def build_samples(self, challenger: Challenger) -> OffPolicySamples:
        """Return the gate's input for `challenger` on this log."""
        return compute_importance(select_rows(challenger.choices, self.rows), self.logged)


class Population:
    """The searches of the splits in `models`, each with the simulator's hidden request."""

    def __init__(
        self,
        context: TrainingContext,
        models: Mapping[Split, RewardModel],
        world: BaseWorld,
        rounds: Iterable[Round],
    ) -> None:
        self._context, self._world = context, world
        self._blocks = [
            (block, model)
            for split, model in models.items()
            for block in context.examples.read_blocks(split)
        ]
        self._actions = [self._predict_actions(*pair) for pair in self._blocks]
        self._requests, was_satisfied = _find_hidden_requests(rounds, [b for b, _ in self._blocks])
        ends = np.cumsum([len(block) for block, _ in self._blocks])
        self._block_rows = np.split(np.arange(ends[-1]), ends[:-1])
        users = np.unique(self._requests.user, return_inverse=True)[1]
        self._user_rows = np.split(users.argsort(), np.bincount(users).cumsum()[:-1])
        labels = np.concatenate([block.satisfaction for block, _ in self._blocks])
        self._labels = self._impute_labels(labels, was_satisfied)

    def create_challenger(self, policy: Policy, incumbent: Policy) -> Challenger:
        """Return the choices and the true values of `policy` against `incumbent`."""
        policies = (policy, incumbent, create_fixed_weights(self._context))
        choices, lists = [], []
        for (block, model), (action_lists, of_actions) in zip(
            self._blocks, self._actions, strict=True
        ):
            batch = RankedBatch(self._context, block, policies)
            batch.action_lists = action_lists.astype(int)
            (of_policies,) = batch.predict_targets(model, batch.lists)
            choices.append(build_choices(batch, of_policies, of_actions))
            lists.append(batch.lists)
        by_policy = np.concatenate(lists).transpose(1, 0, 2)
        true_values = [self.compute_true_values(rankings) for rankings in by_policy]
        return Challenger(concatenate_columns(choices), np.stack(true_values, axis=1))

    def create_logging_policy(
        self, policy: Policy, choose_weights: ChooseWeights | None = None
    ) -> LoggingPolicy:
        """Return `policy` with its own exploration. `choose_weights` replaces its greedy choice."""
        parts = []
        for (block, model), (action_lists, of_actions), rows in zip(
            self._blocks, self._actions, self._block_rows, strict=True
        ):
            batch = RankedBatch(self._context, block, (policy,))
            greedy = batch.weights[:, 0]
            if choose_weights:
                greedy = choose_weights(_select_requests(self._requests, rows))
            greedy_list = rank_candidates(batch.terms, greedy)[:, None, : batch.lists.shape[2]]
            lists = np.concatenate([action_lists, greedy_list.astype(np.int8)], axis=1)
            explored = policy.explorer.compute_probabilities(
                greedy, block.scores, batch.terms, EXPLORE
            )
            probabilities = np.column_stack([explored, 1 - explored.sum(axis=1)])
            predicted = np.hstack([of_actions, *batch.predict_targets(model, greedy_list)])
            parts.append(LoggingPolicy(greedy, probabilities, lists, predicted))
        return concatenate_columns(parts)

    def compute_true_values(self, rankings: np.ndarray) -> np.ndarray:
        """Return the expected targets [b, targets] of `rankings` [b, k]."""
        probability = self._world.compute_satisfaction(self._requests, rankings)
        label = self._labels[:, 0] + probability * np.diff(self._labels)[:, 0]
        feedback = self._world.compute_expected_feedback(self._requests, rankings)
        return self._stack_targets(label, feedback)

    def sample_log(self, policy: LoggingPolicy, rng: np.random.Generator) -> ResampledLog:
        """Return a new log of as many users, served by `policy`."""
        user_count, actions = len(self._user_rows), self._context.fusion.actions
        drawn = [self._user_rows[index] for index in rng.integers(user_count, size=user_count)]
        rows, users = np.concatenate(drawn), np.arange(user_count).repeat(list(map(len, drawn)))
        is_greedy = rng.random(len(rows)) < policy.probabilities[rows, -1]
        is_kept = ~is_greedy | (rng.random(len(rows)) < _GREEDY_SAMPLING_RATE)
        rows, users, is_greedy = rows[is_kept], users[is_kept], is_greedy[is_kept]
        cumulative = policy.probabilities[rows[~is_greedy], :-1].cumsum(axis=1)
        thresholds = rng.random((len(cumulative), 1)) * cumulative[:, -1:]
        options = np.full(len(rows), len(actions))
        options[~is_greedy] = (cumulative < thresholds).sum(axis=1)
        action, weights = options.copy(), policy.greedy_weights[rows]
        weights[~is_greedy] = actions.weights[options[~is_greedy]]
        distinct, inverse = np.unique(weights[is_greedy], axis=0, return_inverse=True)
        action[is_greedy] = actions.find_indices(distinct)[inverse]

        requests, rankings = _select_requests(self._requests, rows), policy.lists[rows, options]
        is_satisfied = rng.random(len(rows)) < self._world.compute_satisfaction(requests, rankings)
        feedback = self._world.sample_feedback(requests, rankings, rng)
        totals = {name: values.sum(axis=1) for name, values in feedback.items()}
        logged = LoggedActions(
            user=users,
            sample_weight=np.where(is_greedy, 1 / _GREEDY_SAMPLING_RATE, 1),
            weights=weights,
            action=action,
            propensity=policy.probabilities[rows, options],
            observed=self._stack_targets(self._labels[rows, is_satisfied.astype(int)], totals),
            predicted=policy.predicted[rows, options],
        )
        return ResampledLog(rows, logged)

    def _predict_actions(self, block: Block, model: RewardModel) -> tuple[np.ndarray, np.ndarray]:
        """Return every action's list [b, a, k] and predictions [b, a, targets]."""
        batch = RankedBatch(self._context, block, (create_fixed_weights(self._context),))
        (predicted,) = batch.predict_targets(model, batch.action_lists)
        return batch.action_lists.astype(np.int8), predicted

    def _stack_targets(self, label: np.ndarray, totals: Mapping[str, np.ndarray]) -> np.ndarray:
        metrics = [totals[name] for name in self._context.profile.observed]
        return np.column_stack([*[label] * FIRST_METRIC, *metrics])

    def _impute_labels(self, labels: np.ndarray, was_satisfied: np.ndarray) -> np.ndarray:
        """Return each search's label [b, 2] if it is not satisfied, and if it is."""
        rng, imputed = np.random.default_rng(0), np.empty((len(labels), 2))
        for state in (0, 1):
            of_all_users = labels[was_satisfied == state]
            for rows in self._user_rows:
                own = labels[rows[was_satisfied[rows] == state]]
                imputed[rows, state] = rng.choice(own if len(own) else of_all_users, len(rows))
        imputed[np.arange(len(labels)), was_satisfied.astype(int)] = labels
        return imputed


def mix_challengers(
    improving: Challenger, harmful: Challenger, target: int, baseline: int, change: float
) -> Challenger:
    """Return `improving`, replaced by `harmful` on enough searches for a true relative `change`."""
    improving_values, harmful_values = (
        improving.true_values[:, CHALLENGER, target],
        harmful.true_values[:, CHALLENGER, target],
    )
    totals = improving_values.sum() + np.cumsum(harmful_values - improving_values)
    is_reached = totals <= (1 + change) * improving.true_values[:, baseline, target].sum()
    if not is_reached.any():
        raise ValueError(f"No mixture changes target {target} by {change}.")
    first, rest = np.s_[: is_reached.argmax() + 1], np.s_[is_reached.argmax() + 1 :]
    return Challenger(
        concatenate_columns(
            [select_rows(harmful.choices, first), select_rows(improving.choices, rest)]
        ),
        np.concatenate([harmful.true_values[first], improving.true_values[rest]]),
    )


def _find_hidden_requests(
    rounds: Iterable[Round], blocks: Sequence[Block]
) -> tuple[Requests, np.ndarray]:
    """Return the requests behind the rows of `blocks`, and whether each was satisfied."""
    rounds = list(rounds)
    search_ids = (search_id for round_ in rounds for search_id in format_search_ids(round_))
    indices = {search_id: index for index, search_id in enumerate(search_ids)}
    rows = np.array([indices[search_id] for block in blocks for search_id in block.search_id])
    arrays = {
        name: np.concatenate([getattr(round_.requests, name) for round_ in rounds])[rows]
        for name in _ARRAY_FIELDS
    }
    # `examples` may store a search's candidates in another order: match them by their scores.
    stored_ranks = np.concatenate([b.scores.sum(axis=2) for b in blocks]).argsort().argsort()
    order = np.take_along_axis(arrays["scores"].sum(axis=2).argsort(), stored_ranks, axis=1)
    for name in ("scores", "traits", "utility"):
        arrays[name] = arrays[name][np.arange(len(rows))[:, None], order].astype(np.float32)
    was_satisfied = np.concatenate([round_.satisfied for round_ in rounds])[rows]
    return Requests(queries=[], contexts=[], day=0, **arrays), was_satisfied


def _select_requests(requests: Requests, rows: np.ndarray) -> Requests:
    return replace(requests, **{name: getattr(requests, name)[rows] for name in _ARRAY_FIELDS})
