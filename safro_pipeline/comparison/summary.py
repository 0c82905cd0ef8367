"""Means, intervals and paired differences over the seeds, and tests of the paper's claims."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from safro.statistics.estimate import Estimate
from safro.statistics.intervals import Interval
from training.comparison.variants import ENTROPIES, GROUP_SIZES

SUMMARY_FILE = "comparison/summary.json"
SUMMARY_FORMAT = 2
REFERENCE = "default"

ClaimVerdict = Literal["held", "failed", "within noise"]


class PaperClaim(NamedTuple):
    """A claim that `variant` has a higher `metric` than each of the `baselines`."""

    text: str
    metric: str
    variant: str
    baselines: tuple[str, ...]


def _list_baselines(sweep: Mapping[float, str] | Mapping[int, str]) -> tuple[str, ...]:
    return tuple(name for name in sweep.values() if name != "paper")


CLAIMS = (
    PaperClaim("Mean NDCG is above AURO's", "ndcg", "paper", ("auro",)),
    PaperClaim(
        "Retention-aware methods retain more than DDPG: RLUR",
        "simulated_retention",
        "rlur",
        ("ddpg",),
    ),
    PaperClaim(
        "Retention-aware methods retain more than DDPG: AURO",
        "simulated_retention",
        "auro",
        ("ddpg",),
    ),
    PaperClaim("Satisfaction rises from G = 2 to G = 32", "reward_model", "G-32", ("G-2",)),
    PaperClaim("NDCG peaks at G = 16", "ndcg", "paper", _list_baselines(GROUP_SIZES)),
    PaperClaim("NDCG peaks at entropy 0.05", "ndcg", "paper", _list_baselines(ENTROPIES)),
    PaperClaim(
        "Satisfaction peaks at entropy 0.05", "reward_model", "paper", _list_baselines(ENTROPIES)
    ),
    PaperClaim(
        "Retention peaks at entropy 0.05",
        "simulated_retention",
        "paper",
        _list_baselines(ENTROPIES),
    ),
    PaperClaim(
        "Satisfaction falls without its reward",
        "reward_model",
        "paper",
        ("paper-engagement-alone",),
    ),
    PaperClaim(
        "Retention falls without the batch term", "simulated_retention", "paper", ("grpo-traf",)
    ),
    PaperClaim("Relevance NDCG rises without TRAF", "ndcg:relevance", "drpo", ("paper",)),
    PaperClaim("Against DDPG, reformulation falls", "off_policy_reformulation", "ddpg", ("paper",)),
    PaperClaim("Against DDPG, watch time rises", "true_watch_time", "paper", ("ddpg",)),
    PaperClaim("Against DDPG, next-day retention rises", "true_retention", "paper", ("ddpg",)),
)


class ClaimResult(BaseModel):
    words: str  # the claim's text
    metric: str
    ruling: ClaimVerdict
    margin: Interval  # in the claim's favour, against the strongest baseline


class ComparisonSummary(BaseModel):
    """The contents of summary.json."""

    format_version: int = SUMMARY_FORMAT
    through: date | None
    searches: int
    seeds: int
    world: int | None
    limits: dict[str, float] = {}  # by guardrail metric; format 1 had no guardrails
    learning_rates: dict[str, float]
    means: dict[str, dict[str, Interval]]  # by variant, then metric
    differences: dict[str, dict[str, Interval]]  # from REFERENCE, paired by seed
    claims: list[ClaimResult]

    def get_points(self, names: list[str], metric: str) -> np.ndarray:
        """Return [2, names]: the means and their intervals' half-widths, NaN where missing."""
        means = (self.means[name].get(metric) for name in names)
        return np.array([(m.value, m.high - m.value) if m else (np.nan, np.nan) for m in means]).T


class SeedResults:
    """Each variant's metrics, by seed. A metric that any seed lacks is omitted."""

    def __init__(self, metrics_by_variant: Mapping[str, Sequence[Mapping[str, float]]]) -> None:
        self._values = {
            name: {
                metric: np.array([metrics[metric] for metrics in seeds])
                for metric in seeds[0]
                if all(metric in metrics for metrics in seeds)
            }
            for name, seeds in metrics_by_variant.items()
        }

    def compute_means(self) -> dict[str, dict[str, Interval]]:
        """Return the mean over seeds, by variant and metric."""
        return {
            name: {metric: _compute_interval(values) for metric, values in metrics.items()}
            for name, metrics in self._values.items()
        }

    def compute_differences(self) -> dict[str, dict[str, Interval]]:
        """Return the paired difference from REFERENCE, by variant and metric."""
        reference = self._values[REFERENCE]
        return {
            name: {
                metric: _compute_interval(values - reference[metric])
                for metric, values in metrics.items()
                if metric in reference
            }
            for name, metrics in self._values.items()
            if name != REFERENCE
        }

    def evaluate_claims(self) -> list[ClaimResult]:
        """Return the results of the claims whose variants all have the claim's metric."""
        return [
            self._evaluate_claim(claim)
            for claim in CLAIMS
            if all(
                claim.metric in self._values.get(n, {}) for n in (claim.variant, *claim.baselines)
            )
        ]

    def _evaluate_claim(self, claim: PaperClaim) -> ClaimResult:
        variant, *baselines = (
            self._values[n][claim.metric] for n in (claim.variant, *claim.baselines)
        )
        margins = [_compute_interval(variant - baseline) for baseline in baselines]
        verdict: ClaimVerdict = "failed"
        if (margin := min(margins, key=lambda interval: interval.high)).high >= 0:
            margin = min(margins, key=lambda interval: interval.low)
            verdict = "held" if margin.low > 0 else "within noise"
        return ClaimResult(words=claim.text, metric=claim.metric, ruling=verdict, margin=margin)


def _compute_interval(values: np.ndarray) -> Interval:
    """Return the mean of `values` with its 95% t interval."""
    return Estimate.from_ratio(values, np.ones(len(values))).compute_interval()
