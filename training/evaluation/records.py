"""The stored result of an evaluation. Field names are the JSON keys of `safro models --json`.

This module imports neither torch nor SciPy, so that read-only commands start quickly.
"""

from typing import Literal

from pydantic import BaseModel

from safro.statistics.guardrails import OffPolicyStatus
from safro.statistics.intervals import Interval

Verdict = Literal["better", "worse", "inconclusive", "unverifiable"]
SegmentType = Literal["user", "context", "query"]


class SignificanceTest(BaseModel):
    """The one-sided test of the gain in satisfaction."""

    number: int  # among the tests against this incumbent in the last 30 days of the log
    level: float
    low: float
    high: float


class Guardrail(BaseModel):
    """One metric's change per search, relative to the production weights."""

    status: OffPolicyStatus
    limit: float  # the largest allowed loss; 1 means that the guardrail is off
    max_risk: float  # the loss that the one-sided bound must exclude
    direction: int = 1  # -1 if less is better, so that a loss is a rise
    predicted_change: float  # by the outcome model alone
    change: Interval | None  # None if the log's exploration supports no estimate
    lower_bound: float | None  # one-sided, 95%
    upper_bound: float | None = None

    @property
    def estimate(self) -> float:
        return self.change.value if self.change else self.predicted_change


class Overlap(BaseModel):
    """How well the log covers one policy, on the searches where the two policies differ."""

    pool: str
    effective_size: float
    mean_weight: float
    balanced: bool  # mean_weight is consistent with 1
    pooling_correction: float


class PairedEstimate(BaseModel):
    challenger: Interval
    incumbent: Interval
    difference: Interval


class OutcomeEstimates(BaseModel):
    """One outcome under inverse propensity scoring, its self-normalised form, and doubly robust."""

    ips: PairedEstimate
    snips: PairedEstimate
    dr: PairedEstimate


class OfflineMetrics(BaseModel):
    """Means over test searches that need no exploration."""

    ndcg: dict[str, float]
    violations: float
    weights: list[float]
    reward_model: float  # predicted satisfaction
    judge: float  # the same, by the outcome model


class CalibrationBin(BaseModel):
    predicted: float
    observed: float
    searches: int


class ModelFit(BaseModel):
    mse: float
    request_only_mse: float  # of the prediction averaged over actions
    constant_mse: float
    calibration: list[CalibrationBin]


class Segment(BaseModel):
    kind: SegmentType
    name: str
    searches: int
    weights: list[float]
    gains: dict[str, Interval]


class RankedItems(BaseModel):
    weights: list[float]
    items: list[str]


class ExampleRanking(BaseModel):
    query: str
    challenger: RankedItems
    incumbent: RankedItems


class FusionDiagnostics(BaseModel):
    replay_rate: float | None
    reranked_rate: float = 0.0  # searches that a Ranker ordered and a later stage changed
    actions: int
    distinct_lists: float
    list_overlap: float
    changed_lists: float
    score_spread: dict[str, float]


class ExplorationPlan(BaseModel):
    explore: float
    searches: int
    days: int
    cost: float  # predicted loss of satisfaction per search
    metric_costs: dict[str, float] = {}  # predicted relative loss of each guardrail metric


class ExplorationAdvice(BaseModel):
    gain: float  # that the plans assume
    plans: list[ExplorationPlan]


class TradeoffPoint(BaseModel):
    """The outcome model's prediction for the best policy under one limit on every metric."""

    limit: float
    gain: float  # in satisfaction, over the production weights
    changes: dict[str, float]


class FixedVector(BaseModel):
    """The best single action within the guardrails. Gains are predicted, over production."""

    weights: list[float]
    gain: float
    challenger_gain: float
    is_as_good: bool


class Evaluation(BaseModel):
    """Fields with a default are absent from runs of format 1."""

    incumbent: str
    verdict: Verdict  # on satisfaction alone
    reason: str
    promotable: bool  # better, and no blockers
    canary_eligible: bool = False  # promising but unproved, and no harm shown
    blockers: list[str] = []  # one sentence for each guardrail or relevance check that fails
    searches: int
    users: int
    explored_searches: int
    gain: Interval | None
    predicted_gain: float | None = None
    incumbent_gain: float | None = None  # predicted, over the production weights
    test: SignificanceTest | None
    guardrails: dict[str, Guardrail] = {}
    violation_rise: Interval | None = None
    overlap: dict[str, Overlap]
    estimates: dict[str, OutcomeEstimates]
    offline: dict[str, OfflineMetrics]
    fit: dict[str, ModelFit]
    segments: list[Segment]
    rankings: list[ExampleRanking]
    diagnostics: FusionDiagnostics
    tradeoff: list[TradeoffPoint] = []
    best_fixed: FixedVector | None = None
    advice: ExplorationAdvice | None
    warnings: list[str]


class RecentScore(BaseModel):
    """A policy's changes from the production weights, by a model of recent days alone."""

    gain: float  # in satisfaction
    changes: dict[str, Interval]  # relative, by guardrail metric


class WeightsEvaluation(BaseModel):
    """The output of `safro evaluate`: one fixed vector against the production weights."""

    objectives: list[str]
    weights: list[float]
    production_weights: list[float]
    verdict: Verdict
    reason: str
    blockers: list[str]
    searches: int
    users: int
    gain: Interval | None
    predicted_gain: float
    guardrails: dict[str, Guardrail]
    overlap: dict[str, Overlap]
