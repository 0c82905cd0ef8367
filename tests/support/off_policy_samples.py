"""Off-policy samples with a known truth, built without a model or a lake.

There are 28 actions on a line. The incumbent, which is also production, logs action 3 and explores
uniformly. The challenger takes action 24, and every action above 20 has its true effect.
"""

import numpy as np

from training.evaluation import gate
from training.evaluation.axes import FIRST_METRIC
from training.evaluation.pools import POOL_COUNT
from training.evaluation.samples import LoggedActions, PolicyChoices, compute_importance
from training.settings import RunSettings

ACTION_COUNT = 28
CHALLENGER_ACTION, INCUMBENT_ACTION = 24, 3
_ACTIONS = np.arange(ACTION_COUNT)
_POLICY_ACTIONS = np.array([CHALLENGER_ACTION, INCUMBENT_ACTION, INCUMBENT_ACTION])
_POOL_RADII = np.array([0, 0, 1, 2, 3])
_POOL_MEMBERS = np.abs(_ACTIONS - _POLICY_ACTIONS[:, None, None]) <= _POOL_RADII[:, None]


def create_samples(
    gain=0.0,
    revenue_change=0.0,
    seed=0,
    *,
    searches=20_000,
    users=500,
    explore=0.4,
    explored_actions=ACTION_COUNT,
    propensity_factor=1,
    claimed_gain=None,
    claimed_revenue_change=None,
    order_rate=0.5,
    order_sigma=0.3,
    violation_rates=(0, 0),
):
    """Return samples whose one metric is revenue: `order_rate` times a log-normal amount.

    The model is right, unless it claims a gain for the challenger's action alone, or another
    revenue change for all actions near it.
    """
    rng, is_affected = np.random.default_rng(seed), _ACTIONS > 20
    satisfaction, revenue = 0.4 + gain * is_affected, 1 + revenue_change * is_affected
    predicted = np.column_stack([*[satisfaction] * FIRST_METRIC, revenue * order_rate])
    if claimed_gain is not None:
        predicted[:, 0] = 0.4 + claimed_gain * (_ACTIONS == CHALLENGER_ACTION)
    if claimed_revenue_change is not None:
        predicted[:, FIRST_METRIC] = (1 + claimed_revenue_change * is_affected) * order_rate
    pool_sizes = _POOL_MEMBERS.sum(axis=2)
    of_pools = _POOL_MEMBERS @ predicted / pool_sizes[..., None]
    corrections = np.pad(predicted[_POLICY_ACTIONS, None] - of_pools, [(0, 0), (1, 0), (0, 0)])

    def repeat_rows(values):
        return np.broadcast_to(values, (searches, *np.shape(values)))

    choices = PolicyChoices(
        weights=repeat_rows(_POLICY_ACTIONS[:, None] + 1.0),
        differs=repeat_rows([False, True, True]),
        violates=rng.random((searches, 3)) < np.take(violation_rates, [0, 1, 1]),
        predicted=repeat_rows(predicted[_POLICY_ACTIONS].astype(np.float32)),
        uses_model=repeat_rows(True),
        first_pool=repeat_rows(POOL_COUNT - _POOL_MEMBERS.sum(axis=1)),
        pool_sizes=repeat_rows(pool_sizes),
        corrections=repeat_rows(corrections.astype(np.float32)),
    )
    user, is_exploring = rng.integers(users, size=searches), rng.random(searches) < explore
    action = np.where(is_exploring, rng.integers(explored_actions, size=searches), INCUMBENT_ACTION)
    label = rng.random(searches) < satisfaction[action] + rng.uniform(-0.25, 0.25, users)[user]
    amount = rng.lognormal(-(order_sigma**2) / 2, order_sigma, searches)
    amount *= rng.random(searches) < order_rate * revenue[action]
    exploration_propensity = propensity_factor * explore / explored_actions
    logged = LoggedActions(
        user=user,
        sample_weight=np.ones(searches),
        weights=action[:, None] + 1.0,
        action=action,
        propensity=exploration_propensity + (1 - explore) * (action == INCUMBENT_ACTION),
        observed=np.column_stack([*[label] * FIRST_METRIC, amount]),
        predicted=predicted[action],
    )
    return compute_importance(choices, logged)


def run_gate(samples, level=0.0125, guardrails=None, direction="increase", **options):
    """Return the gate's result under the default settings, with `guardrails` overrides."""
    settings = RunSettings.model_validate(
        {"guardrails": guardrails or {}, "feedback": {"revenue": {"direction": direction}}}
    )
    return gate.decide_verdict(samples, settings, ["revenue"], level, **options)
