"""How much exploration would let the gate promote a challenger, and what it would cost."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from training.evaluation.axes import (
    CHALLENGER,
    FIRST_METRIC,
    INCUMBENT,
    PRODUCTION_POLICY,
    SATISFACTION,
)
from training.evaluation.records import ExplorationAdvice, ExplorationPlan, Guardrail
from training.evaluation.relative_change import BOUND_TAIL, cap_outliers, compute_pooling_errors
from training.evaluation.samples import (
    OffPolicySamples,
    compute_predicted_means,
    select_observed_rows,
)
from training.evaluation.significance import compute_level
from training.settings import EvaluationSettings

EXPLORATION_RATES = (0.05, 0.1, 0.2)
POWER = 0.8
_MIN_PLANNED_GAIN = 0.01  # assumed when the model predicts less
_EFFECTIVE_SIZE_MARGIN = 1.2  # the realised effective sample size varies between logs


class ExplorationProfile(NamedTuple):
    """The incumbent's exploration scheme, if every request explored."""

    weight_moments: np.ndarray  # [pools from 1 on]: the challenger's mean squared importance
    losses: np.ndarray  # [targets]: the predicted loss per search against the incumbent


def estimate_sample_size(
    samples: OffPolicySamples,
    guardrails: Mapping[str, Guardrail],
    profile: ExplorationProfile,
    settings: EvaluationSettings,
    *,
    held_out_share: float,
    daily_searches: float,
) -> ExplorationAdvice:
    """Return, for each exploration rate, the searches that pass each test with POWER.

    The plans use the significance level of nightly runs, which is the strictest schedule.
    """
    predicted = compute_predicted_means(samples)
    gain = float(predicted[CHALLENGER, SATISFACTION] - predicted[INCUMBENT, SATISFACTION])
    level = compute_level(settings.false_promotion_rate, accrued_days=1)
    # Each requirement [pools from 1 on] is in searches, for importance weights of unit variance.
    differing_share, corrections = _summarize_difference(samples, INCUMBENT)
    provable_gain = np.maximum(gain - np.abs(corrections[1:, SATISFACTION]), _MIN_PLANNED_GAIN)
    variance = samples.residuals[:, SATISFACTION].var() * differing_share
    requirements = [(ndtri(1 - level) + ndtri(POWER)) ** 2 * variance / provable_gain**2]
    requirements += [
        _compute_guardrail_requirement(mature, target, guardrail)
        * len(samples.user)
        / len(mature.user)
        for target, guardrail in enumerate(guardrails.values(), start=FIRST_METRIC)
        if guardrail.status != "off" and len((mature := select_observed_rows(samples, target)).user)
    ]
    for_overlap = _EFFECTIVE_SIZE_MARGIN * settings.min_effective_size / differing_share
    relative_losses = profile.losses / np.maximum(np.abs(predicted[INCUMBENT]), 1e-300)
    plans = []
    for rate in EXPLORATION_RATES:
        weight_variance = profile.weight_moments / rate + 1 / (1 - rate)
        by_test = (np.maximum(requirements, for_overlap) * weight_variance).min(axis=1)
        searches = 1000 * math.ceil(by_test.max() / held_out_share / 1000)
        metric_costs = (rate * relative_losses[FIRST_METRIC:]).tolist()
        plans.append(
            ExplorationPlan(
                explore=rate,
                searches=searches,
                days=math.ceil(searches / daily_searches),
                cost=rate * float(profile.losses[SATISFACTION]),
                metric_costs=dict(zip(guardrails, metric_costs, strict=False)),
            )
        )
    return ExplorationAdvice(gain=max(gain, _MIN_PLANNED_GAIN), plans=plans)


def _compute_guardrail_requirement(
    samples: OffPolicySamples, target: int, guardrail: Guardrail
) -> np.ndarray:
    observed = samples.observed[:, target]
    capped = cap_outliers(observed)
    mean_amount = max(abs(float(np.average(capped, weights=samples.sample_weight))), 1e-12)
    differing_share, corrections = _summarize_difference(samples, PRODUCTION_POLICY)
    variance = (samples.residuals[:, target] - observed + capped).var() * differing_share
    pooling_errors = compute_pooling_errors(corrections[:, target], mean_amount)[1:] / mean_amount
    gain = guardrail.direction * guardrail.predicted_change
    slack = max(guardrail.max_risk + max(gain, -guardrail.limit), 0.01)
    critical_value = ndtri(1 - BOUND_TAIL)
    margins = np.maximum(slack - critical_value * pooling_errors, slack / 10)
    return (
        (critical_value + ndtri(POWER)) ** 2
        * variance
        * capped.any()
        / (mean_amount * margins) ** 2
    )


def _summarize_difference(samples: OffPolicySamples, baseline: int) -> tuple[float, np.ndarray]:
    """Return the share of lists that differ from `baseline`'s, and the challenger's mean pooling
    corrections [pools, targets]."""
    row_shares = samples.sample_weight / samples.sample_weight.sum() * samples.differs[:, baseline]
    return float(row_shares.sum()), np.tensordot(row_shares, samples.corrections[:, CHALLENGER], 1)
