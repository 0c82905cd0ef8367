"""Evaluating a policy on held-out users: read the samples, apply the gate, build the record."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from safro.assignment import PRODUCTION
from safro.bundle import FixedWeights, Policy
from safro.statistics.estimate import Estimate
from training.algorithms.reward_model import RewardModel
from training.context import OUTCOMES, TrainingContext
from training.data.examples import Block, Split
from training.evaluation import gate
from training.evaluation.axes import (
    CHALLENGER,
    COMPARED_POLICIES,
    INCUMBENT,
    PRODUCTION_POLICY,
    SATISFACTION,
)
from training.evaluation.estimators import (
    FIRST,
    SECOND,
    estimate_doubly_robust,
    estimate_ips,
    estimate_snips,
)
from training.evaluation.offline import OfflineSample, collect_warnings
from training.evaluation.pools import describe_pool
from training.evaluation.power_analysis import estimate_sample_size
from training.evaluation.ranked_batch import RankedBatch
from training.evaluation.records import (
    Evaluation,
    OutcomeEstimates,
    Overlap,
    PairedEstimate,
    SignificanceTest,
    WeightsEvaluation,
)
from training.evaluation.samples import (
    OffPolicySamples,
    build_samples,
    compute_predicted_means,
    concatenate_columns,
)
from training.evaluation.segments import SegmentAccumulator
from training.evaluation.significance import SignificanceLevel
from training.evaluation.tradeoff import compute_tradeoff, find_best_fixed_vector
from training.threads import map_in_threads

_MAX_OFFLINE_SEARCHES = 5_000
_MAX_OFFLINE_LISTS = 1_000_000  # searches times actions, which bounds the tables' memory
_MIN_SAMPLING_RATE = 0.05  # of unexplored searches, so that their noise stays small in a large log
_SINGLE_TEST_LEVEL = 0.025


def evaluate_challenger(
    context: TrainingContext,
    challenger: Policy,
    served: Policy | None,
    served_name: str,
    *,
    reward_model: RewardModel,
    outcome_model: RewardModel,
    significance: SignificanceLevel,
) -> Evaluation:
    """Return the evaluation of `challenger` against `served`, or the production weights if None.

    The policy was fitted on neither test nor validation users, so both count. Each is predicted
    by a model that has not seen them: `outcome_model` was fitted on the validation users.
    """
    settings, production = context.settings, create_fixed_weights(context)
    problem = gate.find_incumbent_problem(
        settings, served_name, served.fusion.objectives if served else None
    )
    incumbent = production if problem or served is None else served
    policies = (challenger, incumbent, production)
    offline = _read_offline_sample(context, policies, reward_model, outcome_model)
    diagnostics, segments = offline.compute_diagnostics(), SegmentAccumulator(context)
    models: dict[Split, RewardModel] = {"test": outcome_model, "validation": reward_model}
    parts, days = [], set()
    for batch, batch_samples in _read_samples(context, policies, models):
        segments.add_batch(batch)
        parts.append(batch_samples)
        days.update(np.unique(batch.block.day).tolist())
    samples = concatenate_columns(parts)
    del parts
    metrics = context.profile.observed if settings.fusion.production_weights else ()
    result = gate.decide_verdict(
        samples,
        settings,
        metrics,
        significance.level,
        diagnostics=diagnostics,
        incumbent_problem=problem,
    )
    satisfaction, bounds = result.satisfaction, result.satisfaction.bounds
    advice = None
    # More exploration helps only if what is served draws this run's actions.
    explored = served.fusion.settings if served else settings.deployed_production or settings.fusion
    can_explore = set(explored.objectives) == set(settings.fusion.objectives)
    if result.needs_more_data and can_explore and samples.differs[:, INCUMBENT].any():
        searches = context.profile.searches
        advice = estimate_sample_size(
            samples,
            result.guardrails,
            offline.compute_exploration_profile(),
            settings.evaluation,
            held_out_share=sum(searches[split] for split in models) / sum(searches.values()),
            daily_searches=sum(searches.values()) / len(days),
        )
    tables = (offline.get_predictions("reward_model"), offline.get_predictions("judge"))
    actions = context.fusion.actions.weights
    has_production = bool(settings.fusion.production_weights)
    return Evaluation(
        incumbent=PRODUCTION if incumbent is production else served_name,
        verdict=satisfaction.verdict,
        reason=satisfaction.reason,
        promotable=result.promotable,
        canary_eligible=result.canary_eligible,
        blockers=result.blockers,
        searches=len(samples.user),
        users=len(np.unique(samples.user)),
        explored_searches=int(samples.is_randomized.sum()),
        gain=satisfaction.gain,
        predicted_gain=_compute_predicted_gain(samples),
        incumbent_gain=_compute_predicted_gain(samples, INCUMBENT, PRODUCTION_POLICY),
        test=bounds
        and SignificanceTest(**significance._asdict(), low=bounds.low, high=bounds.high),
        guardrails=result.guardrails,
        violation_rise=result.violation_rise,
        overlap=_describe_overlap(satisfaction),
        estimates=estimate_outcomes(satisfaction),
        offline=offline.compute_policy_metrics(),
        fit={name: offline.compute_model_fit(name) for name in ("reward_model", "judge")},
        segments=segments.build_segments(samples, satisfaction),
        rankings=list(segments.rankings.values()),
        diagnostics=diagnostics,
        tradeoff=compute_tradeoff(*tables, result.guardrails),
        best_fixed=(
            find_best_fixed_vector(*tables, result.guardrails, actions) if has_production else None
        ),
        advice=advice,
        warnings=collect_warnings(diagnostics),
    )


def evaluate_weights(
    context: TrainingContext, weights: Sequence[float], outcome_model: RewardModel
) -> WeightsEvaluation:
    """Return the estimated effect of serving `weights` instead of the production weights.

    A given vector was fitted on no user, so every user outside the model's own split counts.
    """
    production = create_fixed_weights(context)
    policies = (create_fixed_weights(context, weights), production, production)
    offline = _read_offline_sample(context, policies, outcome_model, outcome_model)
    parts = _read_samples(context, policies, {"test": outcome_model, "train": outcome_model})
    samples = concatenate_columns(batch_samples for _, batch_samples in parts)
    result = gate.decide_verdict(
        samples,
        context.settings,
        context.profile.observed,
        _SINGLE_TEST_LEVEL,
        diagnostics=offline.compute_diagnostics(),
        incumbent_problem=gate.find_incumbent_problem(context.settings, PRODUCTION, None),
    )
    return WeightsEvaluation(
        objectives=list(context.fusion.objectives),
        weights=list(weights),
        production_weights=list(context.settings.fusion.production_weights),
        verdict=result.satisfaction.verdict,
        reason=result.satisfaction.reason,
        blockers=result.blockers,
        searches=len(samples.user),
        users=len(np.unique(samples.user)),
        gain=result.satisfaction.gain,
        predicted_gain=_compute_predicted_gain(samples),
        guardrails=result.guardrails,
        overlap=_describe_overlap(result.satisfaction),
    )


def estimate_policy(
    context: TrainingContext, policy: Policy, outcome_model: RewardModel, blocks: Iterable[Block]
) -> tuple[OffPolicySamples, gate.GateResult]:
    """Return the samples of `blocks`, in order, and the gate's result against production."""
    production = create_fixed_weights(context)
    samples = concatenate_columns(
        build_samples(RankedBatch(context, block, (policy, production, production)), outcome_model)
        for block in blocks
    )
    metrics = context.profile.observed
    return samples, gate.decide_verdict(samples, context.settings, metrics, _SINGLE_TEST_LEVEL)


def create_fixed_weights(
    context: TrainingContext, weights: Sequence[float] | None = None
) -> FixedWeights:
    """Return the policy that always serves `weights`, by default the production weights."""
    vector = tuple(context.production_weights.tolist() if weights is None else weights)
    return FixedWeights(context.settings.fusion.model_copy(update={"production_weights": vector}))


def _read_offline_sample(
    context: TrainingContext,
    policies: Sequence[Policy],
    reward_model: RewardModel,
    outcome_model: RewardModel,
) -> OfflineSample:
    sample = OfflineSample(context, {"reward_model": reward_model, "judge": outcome_model})
    limit = min(
        context.settings.evaluation.max_searches,
        _MAX_OFFLINE_SEARCHES,
        _MAX_OFFLINE_LISTS // len(context.fusion.actions),
    )
    for block in context.examples.read_blocks("test", limit):
        sample.add_batch(RankedBatch(context, block, policies))
    return sample


def _read_samples(
    context: TrainingContext, policies: Sequence[Policy], models: Mapping[Split, RewardModel]
) -> Iterator[tuple[RankedBatch, OffPolicySamples]]:
    """Yield every explored search of the splits in `models`, and a sample of the others."""
    counts = {split: context.examples.count_searches(split) for split in models}
    max_searches = context.settings.evaluation.max_searches
    rate = max(max_searches / sum(counts.values()), _MIN_SAMPLING_RATE)

    def build_part(model: RewardModel, block: Block) -> tuple[RankedBatch, OffPolicySamples]:
        batch = RankedBatch(context, block, policies)
        return batch, build_samples(batch, model)

    for split, model in models.items():
        blocks = context.examples.read_weighted_sample(split, round(rate * counts[split]))
        yield from map_in_threads(partial(build_part, model), blocks)


def _compute_predicted_gain(
    samples: OffPolicySamples, policy: int = CHALLENGER, baseline: int = INCUMBENT
) -> float:
    satisfaction = compute_predicted_means(samples)[:, SATISFACTION]
    return float(satisfaction[policy] - satisfaction[baseline])


def _describe_overlap(result: gate.SatisfactionResult) -> dict[str, Overlap]:
    if result.pair is None:
        return {}
    statistics = result.pair.pools
    return {
        name: Overlap(
            pool=describe_pool(pool),
            effective_size=statistics.effective_size[side, pool],
            mean_weight=statistics.mean_weight[side, pool],
            balanced=bool(statistics.is_balanced[side, pool]),
            pooling_correction=statistics.corrections[side, pool, SATISFACTION],
        )
        for side, (name, pool) in enumerate(zip(COMPARED_POLICIES, result.pools, strict=True))
    }


def estimate_outcomes(result: gate.SatisfactionResult) -> dict[str, OutcomeEstimates]:
    """Return each outcome under each estimator, or nothing if the log supports no estimate."""
    if not (result.pair and result.gain):
        return {}
    return {
        name: OutcomeEstimates(
            ips=_describe_pair(estimate_ips(result.pair, result.pools, target)),
            snips=_describe_pair(estimate_snips(result.pair, result.pools, target)),
            dr=_describe_pair(estimate_doubly_robust(result.pair, result.pools, target)),
        )
        for target, name in enumerate(OUTCOMES)
    }


def _describe_pair(values: Estimate) -> PairedEstimate:
    return PairedEstimate(
        challenger=values[FIRST].compute_interval(),
        incumbent=values[SECOND].compute_interval(),
        difference=(values[FIRST] - values[SECOND]).compute_interval(),
    )
