"""One block of logged searches, ranked by each policy and by every action."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from safro.bundle import Policy
from safro.fusion import rank_candidates
from training.algorithms.reward_model import RewardModel
from training.context import TrainingContext
from training.data.examples import Block
from training.evaluation import pools
from training.evaluation.axes import CHALLENGER, INCUMBENT


class RankedBatch:
    """`policies` are the challenger, the incumbent and the production weights, in that order."""

    def __init__(self, context: TrainingContext, block: Block, policies: Sequence[Policy]) -> None:
        self.context, self.block, self.policies = context, block, policies
        self.terms = context.fusion.compute_terms(block.scores)
        decisions = {policy: self._rank_block(policy) for policy in dict.fromkeys(policies)}
        weights, lists = zip(*(decisions[policy] for policy in policies), strict=True)
        self.weights = np.stack(weights, axis=1)  # [b, policies, m]
        self.lists = np.stack(lists, axis=1)  # [b, policies, k]

    @cached_property
    def action_lists(self) -> np.ndarray:
        """[b, actions, k]."""
        return self.context.rank_top_k(self.terms, self.context.fusion.actions.weights)

    @property
    def has_all_candidates(self) -> bool:
        """False if the log holds only shown results, which then depend on the logged action."""
        return self.context.profile.features.candidate_summary

    @cached_property
    def differs(self) -> np.ndarray:
        """bool [b, policies]: whether the policy would show another list than the challenger."""
        choices = self.lists if self.has_all_candidates else self.weights
        return (choices != choices[:, CHALLENGER, None]).any(axis=2)

    @cached_property
    def pool_members(self) -> np.ndarray:
        """bool [b, policies, pools from 1 on, actions]."""
        members = {
            policy: self._find_pool_members(self.policies.index(policy))
            for policy in dict.fromkeys(self.policies)
        }
        return np.stack([members[policy] for policy in self.policies], axis=1)

    def predict_targets(self, model: RewardModel, *lists: np.ndarray) -> list[np.ndarray]:
        """Return the prediction [b, a, targets] for each array of `lists` [b, a, k]."""
        joined = np.concatenate(lists, axis=1)
        outcomes = model.predict_outcomes(self.request, joined)
        predicted = np.concatenate([outcomes, model.predict_amounts(self.request, joined)], axis=2)
        return np.split(predicted, np.cumsum([part.shape[1] for part in lists[:-1]]), axis=1)

    @cached_property
    def request(self) -> dict[str, np.ndarray]:
        """The reward model's inputs."""
        return self.context.encode_request(self.block, self.terms)

    @cached_property
    def _action_violation_counts(self) -> np.ndarray:
        return self._count_violations(self.action_lists)

    def _rank_block(self, policy: Policy) -> tuple[np.ndarray, np.ndarray]:
        """Return `policy`'s weights [b, m], 0 for the objectives that it lacks, and its lists."""
        context, block, terms = self.context, self.block, self.terms
        columns = context.get_columns(policy.fusion.objectives)
        if policy.fusion.settings != context.fusion.settings:
            terms = policy.fusion.compute_terms(block.scores[..., columns])
        own_weights = context.choose_weights(policy, block, terms)
        weights = np.zeros((len(block), len(context.fusion.objectives)))
        weights[:, columns] = own_weights
        return weights, rank_candidates(terms, own_weights)[:, : context.profile.top_k]

    def _find_pool_members(self, policy: int) -> np.ndarray:
        if not self.has_all_candidates:
            actions = self.context.fusion.actions.weights
            differences = (self.weights[:, policy, None] - actions) / (actions.std(axis=0) + 1e-12)
            similarity = -(differences**2).sum(axis=2).round(6)
            return pools.find_pool_members(similarity, np.ones(similarity.shape, bool))
        # A served model never explores an action with more relevance violations than its own.
        counts = self._action_violation_counts
        max_counts = self._count_violations(self.lists[:, [policy, INCUMBENT]]).max(axis=1)
        is_allowed = counts <= np.maximum(max_counts, counts.min(axis=1))[:, None]
        similarity = pools.compute_list_similarity(self.lists[:, policy], self.action_lists)
        return pools.find_pool_members(similarity, is_allowed)

    def _count_violations(self, lists: np.ndarray) -> np.ndarray:
        """Return how many candidates of each list [b, a, k] violate relevance: [b, a]."""
        candidates = np.broadcast_to(np.arange(self.block.candidates), self.terms.shape[:2])
        is_violating = self.context.find_violations(self.block, candidates[..., None])
        counts = np.zeros(lists.shape[:2], int)
        rows = np.flatnonzero(is_violating.any(axis=1))
        counts[rows] = is_violating[rows[:, None, None], lists[rows]].sum(axis=2)
        return counts
