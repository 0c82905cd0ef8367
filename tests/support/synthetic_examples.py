"""Small problems with known optima, written directly to an `examples` table."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from deltalake import write_deltalake

from safro.fusion import Fusion, rank_candidates
from safro.fusion_settings import FusionSettings
from safro.history import HISTORY_FEATURES
from training.algorithms.policy_training import PolicyTrainer
from training.algorithms.reward_model import train_reward_model
from training.context import TrainingContext, gather_by_ranking
from training.data.examples import Examples
from training.data.profiling import build_profile
from training.settings import RunSettings

CANDIDATE_COUNT, SHOWN, SEARCHES_PER_USER = 6, 2, 10
TOPICS = ("guitar", "chess", "pasta", "surfing", "origami")
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]


class IntentProblem:
    """A "learn" query is satisfied by the `depth` score, and a "funny" one by the `fun` score.

    Feedback and the return time follow satisfaction, so no guardrail binds.
    """

    fusion = FusionSettings(
        objectives=("fun", "depth", "relevance"), production_weights=(0.1, 0.2, 0.7)
    )

    def sample_scores(self, rng, count):
        return rng.random((count, CANDIDATE_COUNT, len(self.fusion.objectives)))

    def compute_satisfaction(self, is_learner, shown_scores):
        return self._compute_utility(is_learner, shown_scores) @ [0.8, 0.2]

    def sample_feedback(self, rng, is_learner, shown_scores):
        """Return each objective's feedback [b, SHOWN], by objective index."""
        utility = self._compute_utility(is_learner, shown_scores)
        return {0: rng.random(utility.shape) < utility**2}

    def _compute_utility(self, is_learner, shown_scores):
        return np.where(is_learner[:, None], shown_scores[..., 1], shown_scores[..., 0])


class TradeOffProblem(IntentProblem):
    """Only the first score satisfies. Clicks follow the second, and order values the third.

    An order is worth 500 if the third score is above 0.8, else 5; its rate does not depend on it.
    """

    fusion = FusionSettings(
        objectives=("quality", "click", "revenue"), production_weights=(0.25, 0.45, 0.3)
    )

    def __init__(self, fusion=None, zero_share=0.0):
        self.fusion, self._zero_share = fusion or self.fusion, zero_share

    def sample_scores(self, rng, count):
        scores = super().sample_scores(rng, count)
        return scores * (rng.random(scores.shape) >= self._zero_share)

    def compute_satisfaction(self, is_learner, shown_scores):
        # Lists matter more to learners, so the best policy spends its loss budget on them.
        return 0.5 + np.where(is_learner, 1, 0.1) * (shown_scores[..., 0] @ [0.8, 0.2] - 0.5)

    def compute_order_values(self, revenue_scores):
        return np.where(revenue_scores > 0.8, 500, 5)

    def compute_expected_feedback(self, shown_scores):
        """Return the expected clicks and revenue [b, SHOWN]."""
        clicks = shown_scores[..., 1] * [0.9, 0.45]
        return clicks, 0.5 * clicks * self.compute_order_values(shown_scores[..., 2])

    def sample_feedback(self, rng, is_learner, shown_scores):
        clicks, _ = self.compute_expected_feedback(shown_scores)
        is_clicked = rng.random(clicks.shape) < clicks
        is_ordered = is_clicked & (rng.random(clicks.shape) < 0.5)
        return {1: is_clicked, 2: is_ordered * self.compute_order_values(shown_scores[..., 2])}


def write_examples(
    lake, problem, count=4000, *, learner_share=0.5, shard_shares=(1.0,), edit_columns=None
):
    """Write `count` searches with uniformly random actions, after `edit_columns`."""
    rng, fusion = np.random.default_rng(0), Fusion(problem.fusion)
    is_learner, scores = rng.random(count) < learner_share, problem.sample_scores(rng, count)
    weights = fusion.actions.weights[rng.integers(len(fusion.actions), size=count)]
    shown = rank_candidates(fusion.compute_terms(scores), weights)[:, :SHOWN]
    shown_scores = gather_by_ranking(scores, shown[:, None])[:, 0]
    satisfaction = problem.compute_satisfaction(is_learner, shown_scores)
    positions, feedback = np.zeros(scores.shape[:2], "<i4"), np.full(scores.shape, np.nan)
    np.put_along_axis(positions, shown, np.arange(1, SHOWN + 1), axis=1)
    for index, amounts in problem.sample_feedback(rng, is_learner, shown_scores).items():
        np.put_along_axis(feedback[..., index], shown, amounts, axis=1)
    user, day = np.divmod(np.arange(count), SEARCHES_PER_USER)
    ts = np.datetime64("2025-03-03", "us") + day.astype("m8[D]")
    columns = {
        "search_id": np.arange(count).astype(str),
        "user_id": user.astype(str),
        "ts": pa.array(ts, pa.timestamp("us", "UTC")),
        "day": ts.astype("M8[D]"),
        "bucket": user % 100,
        "query": np.where(is_learner, "learn ", "funny ") + rng.choice(TOPICS, count),
        "context": [{} for _ in range(count)],
        "history": rng.poisson(3, (count, len(HISTORY_FEATURES))).astype(float),
        "item_ids": ["[]"] * count,
        "scores": scores,
        "feedback": feedback,
        "positions": positions,
        "weights": weights,
        "propensity": np.full(count, 1 / len(fusion.actions)),
        "satisfaction": satisfaction,
        "gap_s": 86_400 * (0.5 + 6 * (1 - satisfaction)),
        "reformulated": np.zeros(count, bool),
        "retained": rng.random(count) < satisfaction,
        "split": np.select([user % 100 < 60, user % 100 < 75], ["train", "validation"], "test"),
        "shard": rng.choice(len(shard_shares), count, p=shard_shares),
    }
    if edit_columns:
        edit_columns(columns)
    columns["candidates"] = np.full(count, columns["scores"].shape[1])
    columns["context"] = [json.dumps(context) for context in columns["context"]]
    for name in ("history", "scores", "feedback", "positions", "weights"):
        rows = columns[name].astype("<i4" if name == "positions" else "<f4")
        columns[name] = pa.array([row.tobytes() for row in rows], pa.binary())
    write_deltalake(f"{lake}/examples", pa.table(columns), partition_by=["split", "shard"])


def keep_shown_candidates(columns):
    """An `edit_columns` function that makes the log hold only the shown results."""
    is_shown = columns["positions"] > 0
    for name in ("scores", "feedback", "positions"):
        values = columns[name]
        columns[name] = values[is_shown].reshape(len(values), SHOWN, *values.shape[2:])


def create_context(lake, problem, **sections):
    """Return a context on `lake`. The relevance threshold is 0 unless `reward` is given."""
    sections = {"reward": {"relevance_threshold": 0}} | sections
    examples, settings = Examples(str(lake), 0), RunSettings(fusion=problem.fusion, **sections)
    return TrainingContext(examples, settings, build_profile(examples, settings), seed=0)


class TorchPolicy:
    """Runs a network as its bundle would, without the second that an export takes."""

    def __init__(self, network, context):
        self.network, self.context, self.fusion = network, context, context.fusion

    @torch.no_grad()
    def choose_weights(self, queries, contexts, histories, terms):
        features = self.context.features
        characters = features.encode_queries(queries)
        dense_features = features.encode_dense_features(histories, contexts, terms)
        return self.network(torch.from_numpy(characters), torch.from_numpy(dense_features)).numpy()


def create_policy_trainer(context, model):
    """Return a function from a seed and changed settings, by section, to a trained policy.

    `model` is the reward model of seed 0. Any other seed fits its own.
    """
    trainers = {0: PolicyTrainer(model)}

    def train_policy(seed=0, **sections):
        seeded = replace(context, seed=seed)
        if seed not in trainers:
            trainers[seed] = PolicyTrainer(train_reward_model(seeded)[0])
        changed = seeded.with_changes(**sections)
        return TorchPolicy(trainers[seed].fit_policy(changed)[0], changed)

    return train_policy


def compute_mean_weights(policy, verb):
    """Return the mean weights that `policy` serves to new users, on an unseen topic."""
    scores = IntentProblem().sample_scores(np.random.default_rng(1), 50)
    terms = policy.fusion.compute_terms(scores)
    return policy.choose_weights([f"{verb} knitting"] * len(terms), [], None, terms).mean(axis=0)
