"""The guardrail constraints of training, and the Lagrange multipliers that enforce them.

There are c constraints: one per metric in `profile.observed`, on its relative change from the
production weights, and a last one on the fall in the rate of relevance violations. Each
is oriented so that a positive change is better.
"""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from safro.feedback_settings import get_direction
from safro.fusion import rank_candidates
from training import distributed
from training.algorithms.fitting import compute_mean
from training.context import TrainingContext
from training.data.disk_cache import DiskCachedDataset, Rows, convert_to_batch
from training.data.examples import Block
from training.distributed import DEVICE
from training.models.feature_dropout import FeatureDropout
from training.models.policy import BlendedActor, DiscreteActor
from training.models.reward_model import RewardModel
from training.threads import map_in_threads

_SAMPLE_SEARCHES = 20_000
_SAMPLE_CANDIDATES = 2_000_000
_BISECTION_STEPS = 6
_MARGIN_STRIDE = 5
# Training aims further inside a limit than the final check requires, so that the check rarely
# has to move the policy towards production.
_CHECK_STANDARD_ERRORS = 1.0
_TARGET_STANDARD_ERRORS = 1.5
_TARGET_MARGIN = 0.008  # or half of the limit, if that is smaller
_INTEGRAL_GAIN = 0.05
_PROPORTIONAL_GAIN = 0.5
_SMOOTHING = 0.2
_MAX_MULTIPLIER = 20.0


class ChangeEstimate(NamedTuple):
    """Both are [2, c]: when requests have the user's history, and when they have none."""

    changes: np.ndarray
    standard_errors: np.ndarray


class _SampleBlock(NamedTuple):
    block: Block
    terms: np.ndarray
    request: Rows
    state: Rows
    production_lists: np.ndarray  # [b, 1, k]


class ChangeEstimator:
    """Predicts how an actor's greedy weights change the constrained quantities.

    Under torchrun every process reads the same sample, so all reach the same decision.
    """

    def __init__(self, context: TrainingContext, model: RewardModel) -> None:
        self._context, self._model = context, model
        self._dropout = FeatureDropout(context.features)

    @cached_property
    def baselines(self) -> np.ndarray:
        """What orients and scales each metric [metrics]: the magnitude of its mean under the
        production weights, or 1 if that is 0, negated if less of the metric is better."""
        amounts = [self._model.predict_amounts(s.request, s.production_lists) for s in self._sample]
        means = np.abs(np.concatenate(amounts).mean(axis=(0, 1), dtype=np.float64))
        feedback, metrics = self._context.settings.feedback, self._context.profile.observed
        return np.where(means > 0, means, 1) * [get_direction(feedback, name) for name in metrics]

    def estimate_changes(self, actor: nn.Module, stride: int = 1) -> ChangeEstimate:
        """Return the mean changes, with standard errors from the ensemble and from sampling.

        A `stride` reads only some blocks, and estimates the whole sample's standard errors.
        """
        # `baselines` is computed on first use, which each thread would otherwise do for itself.
        predict = partial(self._predict_changes, actor, self.baselines)
        parts = map_in_threads(predict, self._sample[::stride])
        changes = np.concatenate(list(parts), axis=1)  # [e, searches, 2, c]
        model_variance = changes.mean(axis=1).var(axis=0)
        sampling_variance = changes.mean(axis=0).var(axis=0) / sum(
            len(s.block) for s in self._sample
        )
        return ChangeEstimate(
            changes.mean(axis=(0, 1)), np.sqrt(model_variance + sampling_variance)
        )

    @torch.no_grad()
    def _predict_changes(
        self, actor: nn.Module, baselines: np.ndarray, sample: _SampleBlock
    ) -> np.ndarray:
        block, terms, request, state, production_lists = sample
        query, dense_features = convert_to_batch(state).values()
        weights = [
            actor(query, dense_features),
            actor(query, self._dropout.drop_history(dense_features)),
        ]
        lists = rank_candidates(terms[:, None], torch.stack(weights, dim=1).cpu().numpy())
        lists = np.hstack([lists[..., : production_lists.shape[2]], production_lists])
        amounts = self._model.predict_member_amounts(request, lists) / baselines
        violations = self._context.find_violations(block, lists)[None, ..., None]
        values = np.concatenate([amounts, -1.0 * violations.repeat(len(amounts), 0)], axis=3)
        is_changed = (lists[:, :-1] != production_lists).any(axis=2, keepdims=True)
        return (values[:, :, :-1] - values[:, :, -1:]) * is_changed

    @cached_property
    def _sample(self) -> list[_SampleBlock]:
        context, sample, candidate_count = self._context, [], 0
        for block in context.examples.read_blocks("train", _SAMPLE_SEARCHES):
            terms = context.fusion.compute_terms(block.scores)
            request = context.encode_request(block, terms)
            lists = context.rank_top_k(terms, context.production_weights[None])
            sample.append(
                _SampleBlock(block, terms, request, self._model.encode_state(request), lists)
            )
            if (candidate_count := candidate_count + block.positions.size) > _SAMPLE_CANDIDATES:
                break
        return sample


class Constraints:
    """The limits of one run's settings. Without `training.constrained`, none is active."""

    def __init__(self, context: TrainingContext, estimator: ChangeEstimator) -> None:
        guardrails = context.settings.guardrails
        limits = [guardrails.get_limit(name) for name in context.profile.observed]
        has_threshold = context.relevance_threshold is not None
        max_violation_rise = context.settings.evaluation.max_violation_rise if has_threshold else 1
        self.limits = np.array([*limits, max_violation_rise], float)
        self.is_active = (self.limits < 1) & context.settings.training.constrained
        self._estimator = estimator

    def compute_targets(self, actor: nn.Module | None) -> np.ndarray:
        """Return the mean changes [c] that training aims for: each limit, less a margin.

        The margin grows with the standard error of the predictions for `actor`, if there is one.
        """
        margins = np.minimum(self.limits / 2, _TARGET_MARGIN)
        if actor is not None and self.is_active.any():
            errors = self._estimator.estimate_changes(actor, _MARGIN_STRIDE).standard_errors.max(
                axis=0
            )
            margins = np.maximum(margins, _TARGET_STANDARD_ERRORS * errors)
        return margins - self.limits

    def is_feasible(self, actor: nn.Module) -> bool:
        """Return whether the lower bound of every active change is within its limit."""
        if not self.is_active.any():
            return True
        changes, errors = self._estimator.estimate_changes(actor)
        is_within_limit = changes - _CHECK_STANDARD_ERRORS * errors >= -self.limits
        return bool(is_within_limit[:, self.is_active].all())

    def enforce_limits(self, actor: DiscreteActor | BlendedActor) -> None:
        """Move `actor` towards the production weights until it is feasible, by bisection."""
        if self.is_feasible(actor):
            return
        infeasible, feasible = 0.0, 1.0
        for _ in range(_BISECTION_STEPS):
            actor.set_fallback(middle := (infeasible + feasible) / 2)
            if self.is_feasible(actor):
                feasible = middle
            else:
                infeasible = middle
        actor.set_fallback(feasible)


class LagrangeMultipliers:
    """Dual variables, updated from the greedy policy by a proportional-integral controller.

    Each change is measured in its standard deviation across a request's lists, and each
    multiplier in `reward_spread`, so that one pair of gains suits every metric.
    """

    def __init__(
        self, constraints: Constraints, table: DiskCachedDataset, reward_spread: float
    ) -> None:
        variances = compute_mean(table, lambda b: b["changes"].float().var(dim=1, correction=0))
        is_active = torch.from_numpy(constraints.is_active).to(DEVICE)
        self._scales = is_active / variances.sqrt().clamp(min=1e-4)
        self._constraints, self._reward_spread = constraints, reward_spread
        self._integral, self._shortfall = torch.zeros((2, len(variances)), device=DEVICE)
        self.update_targets(None)

    def update_targets(self, actor: nn.Module | None) -> None:
        """Recompute the margins for the current `actor`."""
        targets = self._constraints.compute_targets(actor)
        self._targets = torch.from_numpy(targets).float().to(DEVICE)

    def update_multipliers(self, greedy_changes: Tensor) -> None:
        """Take a dual step from the changes [b, c] of the greedy actions."""
        changes = distributed.all_reduce_sum(greedy_changes.float().mean(dim=0))
        shortfall = (self._targets - changes / distributed.get_world_size()) * self._scales
        self._shortfall = self._shortfall.lerp(shortfall, _SMOOTHING)
        self._integral = (self._integral + _INTEGRAL_GAIN * shortfall).clamp(0, _MAX_MULTIPLIER)

    def compute_lagrangian(self, rewards: Tensor, changes: Tensor) -> Tensor:
        """Return `rewards` [b, a] plus each multiplier times its `changes` [b, a, c]."""
        multipliers = (self._integral + _PROPORTIONAL_GAIN * self._shortfall).relu()
        return rewards + changes.float() @ (multipliers * self._scales * self._reward_spread)
