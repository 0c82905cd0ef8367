"""What other guardrail limits, or one fixed vector, would gain.

The reward model chooses the actions and the independent outcome model values them, so a choice
does not profit from its own prediction error. These are predictions, and decide no promotion.
"""

from collections.abc import Mapping

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from training.evaluation.axes import CHALLENGER, FIRST_METRIC, PRODUCTION_POLICY, SATISFACTION
from training.evaluation.offline import PredictionTable
from training.evaluation.records import FixedVector, Guardrail, TradeoffPoint

LIMITS = (0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 1.0)
_MAX_TABLE_CELLS = 150_000
_TEMPERATURE = 0.1  # smooths the dual, in standard deviations of the gain across actions
_MAX_MULTIPLIER = 1e3
_EQUIVALENT_GAIN_SHARE = 0.9


def compute_tradeoff(
    selection_table: PredictionTable,
    evaluation_table: PredictionTable,
    guardrails: Mapping[str, Guardrail],
) -> list[TradeoffPoint]:
    """Return the best policy's gain for each of LIMITS, applied to every metric at once."""
    if not guardrails:
        return []
    rows = slice(_MAX_TABLE_CELLS // selection_table.of_actions.shape[1])
    selection_changes, evaluation_changes = (
        _compute_changes(table)[rows] for table in (selection_table, evaluation_table)
    )
    metric_gains = _orient_changes(selection_changes, guardrails)
    points = []
    for limit in LIMITS:
        policy = _solve_policy(selection_changes[..., SATISFACTION], metric_gains, limit)
        changes = np.einsum("ba,bat->t", policy, evaluation_changes) / len(policy)
        points.append(
            TradeoffPoint(
                limit=limit,
                gain=changes[SATISFACTION],
                changes=dict(zip(guardrails, changes[FIRST_METRIC:].tolist(), strict=True)),
            )
        )
    return points


def find_best_fixed_vector(
    selection_table: PredictionTable,
    evaluation_table: PredictionTable,
    guardrails: Mapping[str, Guardrail],
    actions: np.ndarray,
) -> FixedVector | None:
    """Return the best of `actions` [a, m] within the limits, or None if production is the best."""
    limits = np.array([guardrail.limit for guardrail in guardrails.values()])
    selection_changes, evaluation_changes = (
        _compute_changes(table).mean(axis=0) for table in (selection_table, evaluation_table)
    )
    worst_changes = _orient_changes(
        np.stack([selection_changes, evaluation_changes]), guardrails
    ).min(axis=0)
    gains = np.where(
        ((worst_changes >= -limits) | (limits >= 1)).all(axis=1),
        selection_changes[:, SATISFACTION],
        0,
    )
    if gains[best := gains.argmax()] <= 0:
        return None
    satisfaction = evaluation_table.of_policies[..., SATISFACTION].mean(axis=0)
    gain = float(evaluation_changes[best, SATISFACTION])
    challenger_gain = float(satisfaction[CHALLENGER] - satisfaction[PRODUCTION_POLICY])
    return FixedVector(
        weights=actions[best].tolist(),
        gain=gain,
        challenger_gain=challenger_gain,
        is_as_good=gain > 0 and gain >= _EQUIVALENT_GAIN_SHARE * challenger_gain,
    )


def _compute_changes(table: PredictionTable) -> np.ndarray:
    """Return each action's change from production [b, a + 1, targets], relative for metrics.

    The last action is the production weights, which need not be in the action space.
    """
    production = table.of_policies[:, PRODUCTION_POLICY, None]
    changes = np.concatenate([table.of_actions, production], axis=1) - production
    changes[..., FIRST_METRIC:] /= np.abs(production.mean(axis=0)[:, FIRST_METRIC:]).clip(min=1e-12)
    return changes


def _orient_changes(changes: np.ndarray, guardrails: Mapping[str, Guardrail]) -> np.ndarray:
    """Return the metrics of `changes` [..., targets], with the sign that is positive if better."""
    return changes[..., FIRST_METRIC:] * [guardrail.direction for guardrail in guardrails.values()]


def _solve_policy(gains: np.ndarray, changes: np.ndarray, limit: float) -> np.ndarray:
    """Return the action probabilities [b, a] that maximise mean `gains` [b, a], subject to mean
    `changes` [b, a, metrics] >= -`limit`, by minimising the Lagrange dual."""
    gains = gains / max(float(gains.std(axis=1).mean()), 1e-9) / _TEMPERATURE
    scales = np.maximum(changes.std(axis=1).mean(axis=0), 1e-6)
    slack = ((changes + limit) / scales).astype(np.float64)

    def compute_dual(multipliers: np.ndarray) -> tuple[float, np.ndarray]:
        logits = gains + slack @ multipliers
        log_sums = logsumexp(logits, axis=1, keepdims=True)
        gradient = np.tensordot(np.exp(logits - log_sums), slack, 2) / len(gains)
        return float(log_sums.mean()), gradient

    bounds = [(0, _MAX_MULTIPLIER)] * len(scales)
    solution = minimize(compute_dual, np.zeros(len(scales)), jac=True, bounds=bounds, tol=1e-4)
    return softmax(gains + slack @ solution.x, axis=1)
