"""Scoring served policies with a reward model that was fitted to recent days alone."""

from collections.abc import Mapping

import numpy as np

from safro.bundle import Policy
from safro.statistics.intervals import Interval
from training.algorithms.reward_model import train_reward_model
from training.context import TrainingContext
from training.evaluation.axes import SATISFACTION
from training.evaluation.evaluate import create_fixed_weights
from training.evaluation.ranked_batch import RankedBatch
from training.evaluation.records import RecentScore

_SCORED_SEARCHES = 10_000
_STANDARD_ERRORS = 2


def score_policies(
    context: TrainingContext, policies: Mapping[str, Policy]
) -> dict[str, RecentScore]:
    """Return each policy's predicted changes from the production weights, by its name.

    The training split of `context` holds the recent days.
    """
    model, _ = train_reward_model(context, context.settings.evaluation.max_searches)
    compared = (*policies.values(), create_fixed_weights(context))
    satisfaction, amounts, count = np.zeros(1), np.zeros(1), 0
    for block in context.examples.read_blocks("train", _SCORED_SEARCHES):
        batch = RankedBatch(context, block, compared)
        outcomes = model.predict_outcomes(batch.request, batch.lists)
        satisfaction = satisfaction + outcomes[..., SATISFACTION].sum(axis=0)  # [policies]
        by_member = model.predict_member_amounts(batch.request, batch.lists)
        amounts = amounts + by_member.sum(axis=1)  # [members, policies, metrics]
        count += len(block)
    baselines = np.abs(amounts[:, -1:])
    changes = (amounts - amounts[:, -1:]) / np.where(baselines > 0, baselines, np.inf)
    return {
        name: RecentScore(
            gain=(satisfaction[index] - satisfaction[-1]) / count,
            changes={
                metric: Interval.from_margin(values.mean(), _STANDARD_ERRORS * values.std())
                for metric, values in zip(
                    context.profile.observed, changes[:, index].T, strict=True
                )
            },
        )
        for index, name in enumerate(policies)
    }
