"""Simulated retention: the probability of a next-day return, given a day's ranked lists.

The outcome model predicts the response to each list. A logistic regression, fitted to validation
users, maps a user-day's mean response and the user's history to the probability of a return.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from training.context import OUTCOMES, TrainingContext
from training.data.examples import Block
from training.data.users import hash_block_users, sample_users
from training.models.reward_model import RewardModel

_SAMPLE_SEARCHES = 100_000
_RESPONSE_INDICES = [OUTCOMES.index("reformulation"), OUTCOMES.index("engagement")]
_RIDGE = 0.05  # only keeps the coefficients finite


class RetentionSimulator:
    def __init__(self, context: TrainingContext, outcome_model: RewardModel) -> None:
        blocks, outcomes = list(sample_users(context.examples, "validation", _SAMPLE_SEARCHES)), []
        for block in blocks:
            terms = context.fusion.compute_terms(block.scores)
            request = context.encode_request(block, terms)
            logged_lists = context.get_logged_ranking(block, terms)[:, None]
            outcomes.append(outcome_model.predict_outcomes(request, logged_lists)[:, 0])
        features, retained = _aggregate_user_days(blocks, np.concatenate(outcomes))
        self._coefficients = fit_logistic_regression(features, retained)

    def predict_retention(self, blocks: list[Block], outcomes: np.ndarray) -> float:
        """Return the mean over the user-days in `blocks`, given `outcomes` [searches, OUTCOMES]."""
        features, _ = _aggregate_user_days(blocks, outcomes)
        return float(expit(features @ self._coefficients).mean())


def build_history_features(block: Block) -> np.ndarray:
    """Return [b, 2 + history features]: an intercept, a new-user indicator, and the history."""
    history = np.arcsinh(np.nan_to_num(block.history))
    return np.column_stack([np.ones(len(block)), np.isnan(block.history[:, 0]), history])


def fit_logistic_regression(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the coefficients [columns] for `features` [rows, columns] and `targets` in [0, 1]."""

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = features @ coefficients
        loss = (np.logaddexp(0, logits) - targets * logits).sum()
        gradient = features.T @ (expit(logits) - targets)
        return loss + _RIDGE * coefficients @ coefficients, gradient + 2 * _RIDGE * coefficients

    return minimize(compute_loss, np.zeros(features.shape[1]), jac=True, method="BFGS").x


def _aggregate_user_days(
    blocks: list[Block], outcomes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each user-day's mean features, and whether a return followed it."""
    keys = [
        np.column_stack([hash_block_users(b), np.array(b.day, "M8[D]").view(int)]) for b in blocks
    ]
    _, groups = np.unique(np.concatenate(keys), return_inverse=True, axis=0)
    logged = [np.column_stack([build_history_features(b), b.retained]) for b in blocks]
    columns = np.column_stack([outcomes[:, _RESPONSE_INDICES], np.concatenate(logged)]).T
    means = np.column_stack([np.bincount(groups, c) / np.bincount(groups) for c in columns])
    return means[:, :-1], means[:, -1]
