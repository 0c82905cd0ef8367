"""Metrics and diagnostics that need no exploration, on a sample of test searches."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from safro.exploration import Explorer
from safro.replay import replay_orders
from training.algorithms.reward_model import RewardModel
from training.context import TrainingContext
from training.evaluation.axes import CHALLENGER, COMPARED_POLICIES, INCUMBENT, SATISFACTION
from training.evaluation.pools import compute_list_similarity
from training.evaluation.power_analysis import ExplorationProfile
from training.evaluation.ranked_batch import RankedBatch
from training.evaluation.records import CalibrationBin, FusionDiagnostics, ModelFit, OfflineMetrics

_CALIBRATION_BINS = 10
_MIN_RERANKED_AGREEMENT = 0.75  # a list that agrees less with its replay has another formula
_LOW_REPLAY_RATE = 0.9
_DOMINANT_SPREAD = 0.8
_HIGH_LIST_OVERLAP = 0.98


class PredictionTable(NamedTuple):
    """One model's predictions for the sampled searches."""

    of_policies: np.ndarray  # [b, policies, targets]
    of_actions: np.ndarray  # [b, actions, targets]
    of_shown: np.ndarray  # [b, 1, targets]


class OfflineSample:
    """Collects per-search values batch by batch. `models` maps record keys to models."""

    def __init__(self, context: TrainingContext, models: dict[str, RewardModel]) -> None:
        self._context, self._models = context, models
        self._columns: dict[str, list[np.ndarray]] = defaultdict(list)
        self._predictions: dict[str, list[list[np.ndarray]]] = defaultdict(list)

    def add_batch(self, batch: RankedBatch) -> None:
        """Add the searches of `batch` to the sample."""
        context, block = self._context, batch.block
        shown = context.get_logged_ranking(block, batch.terms)[:, None]
        for name, model in self._models.items():
            self._predictions[name].append(
                batch.predict_targets(model, batch.lists, batch.action_lists, shown)
            )
        overlap = compute_list_similarity(batch.lists[:, INCUMBENT], batch.action_lists)
        columns = {
            "ndcg": context.compute_objective_ndcgs(block, batch.lists),
            "violations": context.find_violations(block, batch.lists),
            "weights": batch.weights,
            "satisfaction": context.get_outcomes(block)[:, SATISFACTION],
            "distinct_lists": _count_distinct_lists(batch.action_lists),
            "list_overlap": overlap.mean(axis=1),
            "changed_lists": batch.differs[:, INCUMBENT],
            "score_spread": context.features.clip_terms(batch.terms).std(axis=1),
            **self._replay_orders(batch),
            **self._compute_exploration(batch),
        }
        for name, values in columns.items():
            self._columns[name].append(values)

    def get_predictions(self, model_name: str) -> PredictionTable:
        """Return the predictions of one of `models` for all searches added so far."""
        parts = zip(*self._predictions[model_name], strict=True)
        return PredictionTable(*map(np.concatenate, parts))

    def compute_policy_metrics(self) -> dict[str, OfflineMetrics]:
        """Return the challenger's and the incumbent's means."""
        ndcgs, objectives = self._compute_mean("ndcg"), self._context.fusion.objectives
        predicted = {
            name: self.get_predictions(name).of_policies[..., SATISFACTION].mean(axis=0).tolist()
            for name in self._models
        }
        return {
            name: OfflineMetrics(
                ndcg=dict(zip(objectives, ndcgs[policy].tolist(), strict=True)),
                violations=self._compute_mean("violations")[policy],
                weights=self._compute_mean("weights")[policy].tolist(),
                reward_model=predicted["reward_model"][policy],
                judge=predicted["judge"][policy],
            )
            for name, policy in COMPARED_POLICIES.items()
        }

    def compute_model_fit(self, model_name: str) -> ModelFit:
        """Return how well one of `models` predicts the logged satisfaction."""
        table, observed = self.get_predictions(model_name), self._get_column("satisfaction")
        predicted = table.of_shown[:, 0, SATISFACTION]
        request_only = table.of_actions[..., SATISFACTION].mean(axis=1)
        bins = np.minimum(predicted * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
        return ModelFit(
            mse=np.mean((predicted - observed) ** 2),
            request_only_mse=np.mean((request_only - observed) ** 2),
            constant_mse=observed.var(),
            calibration=[
                CalibrationBin(
                    predicted=predicted[bins == index].mean(),
                    observed=observed[bins == index].mean(),
                    searches=count,
                )
                for index, count in zip(*np.unique(bins, return_counts=True), strict=True)
            ],
        )

    def compute_diagnostics(self) -> FusionDiagnostics:
        """Return the checks of the fusion formula and its actions."""
        spread, fusion = self._compute_mean("score_spread"), self._context.fusion
        shares = (spread / max(spread.sum(), 1e-300)).tolist()
        is_testable = len(self._get_column("is_replayed")) > 0
        return FusionDiagnostics(
            replay_rate=float(self._compute_mean("is_replayed")) if is_testable else None,
            reranked_rate=float(self._compute_mean("is_reranked")) if is_testable else 0,
            actions=len(fusion.actions),
            distinct_lists=float(self._compute_mean("distinct_lists")),
            list_overlap=float(self._compute_mean("list_overlap")),
            changed_lists=float(self._compute_mean("changed_lists")),
            score_spread=dict(zip(fusion.objectives, shares, strict=True)),
        )

    def compute_exploration_profile(self) -> ExplorationProfile:
        """Return the variance and the predicted cost of exploring as the incumbent does."""
        table, probabilities = self.get_predictions("judge"), self._get_column("exploration")
        losses = table.of_policies[:, INCUMBENT, None] - table.of_actions
        return ExplorationProfile(
            weight_moments=np.maximum(self._compute_mean("weight_moments"), 1),
            losses=np.einsum("ba,bat->t", probabilities, losses) / len(losses),
        )

    def _get_column(self, name: str) -> np.ndarray:
        return np.concatenate(self._columns[name])

    def _compute_mean(self, name: str) -> np.ndarray:
        return self._get_column(name).mean(axis=0, dtype=np.float64)

    def _replay_orders(self, batch: RankedBatch) -> dict[str, np.ndarray]:
        context, block = self._context, batch.block
        has_production = bool(context.settings.fusion.production_weights)
        weights = context.get_logged_weights(block) if has_production else block.weights
        weights = np.where(block.has_other_weights[:, None], np.nan, weights)
        replay = replay_orders(batch.terms, weights, block.positions, context.profile.top_k)
        is_close = ~replay.is_replayed & (replay.agreement >= _MIN_RERANKED_AGREEMENT)
        return {
            "is_replayed": replay.is_replayed[replay.is_testable],
            "is_reranked": (is_close & block.is_ranker_logged)[replay.is_testable],
        }

    def _compute_exploration(self, batch: RankedBatch) -> dict[str, np.ndarray]:
        scheme = batch.policies[INCUMBENT].explorer
        explorer = Explorer(self._context.fusion, scheme.uniform_share, scheme.relevance)
        probabilities = explorer.compute_probabilities(
            batch.weights[:, INCUMBENT], batch.block.scores, batch.terms, 1.0
        )
        inverse = np.divide(1, probabilities, out=0 * probabilities, where=probabilities > 0)
        members = batch.pool_members[:, CHALLENGER]
        moments = (members * inverse[:, None]).sum(axis=2) / members.sum(axis=2) ** 2
        return {"exploration": probabilities, "weight_moments": moments}


def collect_warnings(diagnostics: FusionDiagnostics) -> list[str]:
    """Return one message for each diagnostic that suggests a wrong fusion setting."""
    warnings = []
    replay_rate, spread = diagnostics.replay_rate, diagnostics.score_spread
    if replay_rate is not None and replay_rate < _LOW_REPLAY_RATE:
        warnings.append(
            f"The logged weights reproduce the logged order in only {replay_rate:.0%} of searches. "
            "That is expected if a later stage reorders the list. Otherwise check "
            "fusion.objectives, fusion.transforms and fusion.scales."
        )
    widest = max(spread, key=spread.__getitem__)
    if spread[widest] > _DOMINANT_SPREAD:
        warnings.append(
            f"The {widest} score has {spread[widest]:.0%} of the spread between candidates, so it "
            "decides the order under most weights. Rescale it with fusion.scales."
        )
    if diagnostics.list_overlap > _HIGH_LIST_OVERLAP:
        warnings.append("All actions give nearly the same list, so the weights have little effect.")
    return warnings


def _count_distinct_lists(lists: np.ndarray) -> np.ndarray:
    """Return the number [b] of different lists in `lists` [b, a, k]."""
    digests = np.sort(lists @ np.random.default_rng(0).integers(2**40, size=lists.shape[2]))
    return 1 + (np.diff(digests) != 0).sum(axis=1)
