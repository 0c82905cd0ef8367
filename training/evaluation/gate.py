"""The promotion rule: the only place that decides an off-policy verdict.

The verdict is about satisfaction, challenger against incumbent:

    unverifiable   the log cannot support an estimate; `reason` names the cause
    better         the one-sided lower bound of the doubly robust gain is above 0
    worse          the upper end of its 95% interval is below 0
    inconclusive   otherwise

A challenger is promotable if it is better and has no blocker. Its blockers are:

    a guardrail metric, measured against the production weights, whose estimate is past its limit
    or whose one-sided 95% bound does not exclude a loss of guardrails.max_risk;
    a significant rise in relevance violations of more than evaluation.max_violation_rise.

A challenger that is not promotable may become a canary if its gain is probably positive and no
harm is shown. safro_pipeline.rollout acts on the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from safro.feedback_settings import get_direction
from safro.statistics.intervals import Interval
from training.evaluation.axes import (
    CHALLENGER,
    COMPARED_POLICIES,
    FIRST_METRIC,
    INCUMBENT,
    PRODUCTION_POLICY,
    SATISFACTION,
)
from training.evaluation.estimators import (
    FIRST,
    SECOND,
    PolicyPair,
    PoolPair,
    UserClusters,
    estimate_doubly_robust,
)
from training.evaluation.pools import POOL_SHARES
from training.evaluation.records import FusionDiagnostics, Guardrail, Verdict
from training.evaluation.relative_change import estimate_relative_change
from training.evaluation.samples import (
    OffPolicySamples,
    compute_predicted_means,
    select_observed_rows,
    select_rows,
)
from training.settings import EvaluationSettings, RunSettings

MIN_USERS = 30


@dataclass(frozen=True)
class SatisfactionResult:
    verdict: Verdict
    reason: str
    pair: PolicyPair | None = None
    pools: PoolPair = (0, 0)
    gain: Interval | None = None  # 95%
    bounds: Interval | None = None  # at the test's level


@dataclass(frozen=True)
class GateResult:
    satisfaction: SatisfactionResult
    guardrails: dict[str, Guardrail]
    violation_rise: Interval
    blockers: list[str]
    promotable: bool
    canary_eligible: bool
    needs_more_data: bool  # more exploration could make it promotable


def decide_verdict(
    samples: OffPolicySamples,
    settings: RunSettings,
    metrics: Sequence[str],
    level: float,
    *,
    diagnostics: FusionDiagnostics | None = None,
    incumbent_problem: str | None = None,
) -> GateResult:
    """Apply the promotion rule at the one-sided significance `level`.

    `metrics` names the targets from FIRST_METRIC on. `incumbent_problem` says why the incumbent
    in `samples` is not the one that is served, if it is not.
    """
    is_randomized = samples.is_randomized
    randomized = samples if is_randomized.all() else select_rows(samples, is_randomized)
    replay_problem = check_replay_rate(diagnostics, settings.evaluation)
    if replay_problem:
        satisfaction = SatisfactionResult("unverifiable", replay_problem)
    else:
        satisfaction = compare_satisfaction(randomized, settings.evaluation, level)
    if incumbent_problem:
        reason = f"{incumbent_problem} {satisfaction.reason}"
        satisfaction = replace(satisfaction, verdict="unverifiable", reason=reason, bounds=None)

    predicted = compute_predicted_means(samples)
    guardrails = {
        name: _check_guardrail(
            name, target, None if replay_problem else randomized, predicted, settings
        )
        for target, name in enumerate(metrics, start=FIRST_METRIC)
    }
    blockers = [
        _describe_guardrail_failure(name, guardrail)
        for name, guardrail in guardrails.items()
        if guardrail.status not in ("passed", "off")
    ]

    violation_rise = _estimate_violation_rise(samples)
    violates_relevance = violation_rise.low > settings.evaluation.max_violation_rise
    if violates_relevance:
        blockers.append(
            f"Relevance violations rise by {violation_rise.value:.2%} of lists, more than "
            f"evaluation.max_violation_rise={settings.evaluation.max_violation_rise:g}."
        )

    promotable = satisfaction.verdict == "better" and not blockers
    predicted_gain = predicted[CHALLENGER, SATISFACTION] - predicted[INCUMBENT, SATISFACTION]
    estimated_gain = satisfaction.gain.value if satisfaction.gain else 0
    is_promising = satisfaction.verdict == "better" or predicted_gain + estimated_gain > 0
    shows_harm = violates_relevance or any(map(_shows_harm, guardrails.values()))
    is_undecided = not (
        promotable or shows_harm or replay_problem or satisfaction.verdict == "worse"
    )
    canary_eligible = bool(is_undecided and is_promising and not incumbent_problem)
    return GateResult(
        satisfaction,
        guardrails,
        violation_rise,
        blockers,
        promotable,
        canary_eligible,
        is_undecided,
    )


def compare_satisfaction(
    randomized: OffPolicySamples, settings: EvaluationSettings, level: float
) -> SatisfactionResult:
    """Return the verdict on satisfaction, from samples that are all randomized."""
    if not len(randomized.user):
        return SatisfactionResult(
            "unverifiable",
            "The log has no exploration: no held-out search has weights for these objectives and "
            "a propensity below 1.",
        )
    pair = PolicyPair(randomized, INCUMBENT)
    # Choose each pool by its noise and its reliance on the model, without using its outcomes.
    noise = randomized.residuals[:, SATISFACTION].std() * pair.pools.noise
    errors = 2 * noise + np.abs(pair.pools.corrections[..., SATISFACTION])
    uses_model = randomized.uses_model.all()
    if not uses_model:
        errors = np.indices(errors.shape)[1]  # the smallest usable pool
    pools = pair.choose_pools(errors, settings.min_effective_size)
    if not pair.differs.any():
        reason = "The challenger gives the incumbent's list on every explored search."
        no_gain = Interval.from_margin(0, 0)
        return SatisfactionResult("inconclusive", reason, pair, pools, no_gain)
    if problem := _check_overlap(pair, pools, settings):
        return SatisfactionResult("unverifiable", problem, pair, pools)

    values = estimate_doubly_robust(pair, pools, SATISFACTION)
    difference = values[FIRST] - values[SECOND]
    # Widening by the whole pooling correction means that `better` holds for the pools
    # themselves, whose estimates no model can bias.
    widening = abs(pair.compute_pooling_correction(pools, SATISFACTION))
    if not uses_model:  # there is no correction, so allow for one in proportion to the pools
        widening = float(2 * POOL_SHARES[list(pools)].sum() * abs(difference.value))
    gain = difference.compute_interval(0.025, widening)
    bounds = difference.compute_interval(level, widening)
    verdict: Verdict = "better" if bounds.low > 0 else "worse" if gain.high < 0 else "inconclusive"
    reason = (
        f"The challenger changes satisfaction by {gain.value:+.3f} (95% interval {gain.low:+.3f} "
        f"to {gain.high:+.3f}) on {pair.clusters.user_count:,} held-out users."
    )
    if verdict == "inconclusive" and gain.low > 0:
        reason += f" At this test's level of {level:.2%}, its lower bound is {bounds.low:+.3f}."
    return SatisfactionResult(verdict, reason, pair, pools, gain, bounds)


def check_replay_rate(
    diagnostics: FusionDiagnostics | None, settings: EvaluationSettings
) -> str | None:
    """Return why the log's formula is not this run's, or None if it is."""
    if diagnostics is None or diagnostics.replay_rate is None:
        return None
    if diagnostics.replay_rate + diagnostics.reranked_rate >= settings.min_replay_rate:
        return None
    return (
        f"The logged weights reproduce the logged order in {diagnostics.replay_rate:.0%} of "
        f"searches, below evaluation.min_replay_rate={settings.min_replay_rate:g}. Check "
        "fusion.objectives, fusion.transforms and fusion.scales. If they are right and a later "
        "stage reorders the list, set evaluation.min_replay_rate=0."
    )


def find_incumbent_problem(
    settings: RunSettings, served_name: str, served_objectives: Sequence[str] | None
) -> str | None:
    """Return why the served policy cannot be compared with, or None if it can.

    `served_objectives` is None if the production weights are served.
    """
    objectives, production = set(settings.fusion.objectives), settings.deployed_production
    if not settings.fusion.production_weights:
        return (
            "The production weights are unknown, because the log has no weights: set "
            "fusion.production_weights."
        )
    if production and (omitted := production.get_formula().keys() - objectives):
        return (
            "Cannot compare with the production weights, because this run does not read "
            f"{', '.join(sorted(omitted))}. Deploy weights that do not, with `safro promote "
            "--weights NAME=W,...`. The following is against their remaining terms."
        )
    if omitted := set(served_objectives or ()) - objectives:
        return (
            f"Cannot compare with the served model {served_name}, because this run does not read "
            f"{', '.join(sorted(omitted))}. `safro promote --canary RUN` compares them online. "
            "The following is against the production weights."
        )
    return None


def _check_overlap(pair: PolicyPair, pools: PoolPair, settings: EvaluationSettings) -> str | None:
    for side, name in enumerate(COMPARED_POLICIES):
        cell = (side, pools[side])
        if (size := pair.pools.effective_size[cell]) < settings.min_effective_size:
            return (
                f"The {name}'s effective sample size is {size:.0f}, below "
                f"evaluation.min_effective_size={settings.min_effective_size:g}."
            )
        if not pair.pools.is_balanced[cell]:
            return (
                f"The {name}'s importance weights average {pair.pools.mean_weight[cell]:.2f}, "
                "not 1. The logged propensities are wrong, or some actions were never explored."
            )
    if (user_count := pair.clusters.user_count) < MIN_USERS:
        return f"Only {user_count} held-out users have explored searches; {MIN_USERS} are needed."
    return None


def _check_guardrail(
    name: str,
    target: int,
    randomized: OffPolicySamples | None,
    predicted: np.ndarray,
    settings: RunSettings,
) -> Guardrail:
    rule = settings.guardrails.get_rule(name, get_direction(settings.feedback, name))
    amount, baseline = predicted[[CHALLENGER, PRODUCTION_POLICY], target]
    predicted_change = float((amount - baseline) / abs(baseline)) if baseline else 0.0
    result, mature = None, randomized and select_observed_rows(randomized, target)
    if mature and len(np.unique(mature.user)) >= MIN_USERS:
        pair, min_size = (
            PolicyPair(mature, PRODUCTION_POLICY),
            settings.evaluation.min_effective_size,
        )
        result = estimate_relative_change(pair, target, predicted_change, min_size)
    change, lower_bound, upper_bound = result or (None, None, None)
    worst_bound = lower_bound if rule.direction > 0 else upper_bound
    return Guardrail(
        status=rule.check_off_policy(
            change.value if change else predicted_change, change, worst_bound
        ),
        **rule._asdict(),
        predicted_change=predicted_change,
        change=change,
        lower_bound=lower_bound,
        upper_bound=upper_bound,
    )


def _shows_harm(guardrail: Guardrail) -> bool:
    is_large_loss = guardrail.direction * guardrail.estimate < -guardrail.max_risk
    return guardrail.status == "broken" or (guardrail.status == "exceeded" and is_large_loss)


def _describe_guardrail_failure(name: str, guardrail: Guardrail) -> str:
    if guardrail.status != "unproved":
        source = "estimated" if guardrail.change else "predicted"
        return (
            f"The {source} change in {name} is {guardrail.estimate:+.1%}, past its limit of "
            f"{-guardrail.direction * guardrail.limit:+z.1%}."
        )
    if guardrail.change is None:
        return f"The log has too little exploration to estimate the change in {name}."
    harm, bound = (
        ("loss", guardrail.lower_bound)
        if guardrail.direction > 0
        else ("rise", guardrail.upper_bound)
    )
    return (
        f"The log cannot exclude a {harm} of {guardrail.max_risk:.0%} in {name}: its one-sided 95% "
        f"bound is {bound:+.1%}."
    )


def _estimate_violation_rise(samples: OffPolicySamples) -> Interval:
    rates = UserClusters(samples.user, samples.sample_weight).compute_mean(samples.violates)
    return (rates[CHALLENGER] - rates[INCUMBENT]).compute_interval()
