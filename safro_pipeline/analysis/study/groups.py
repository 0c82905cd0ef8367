"""The label's mean by later outcome and by search behaviour."""

import numpy as np

from etl.jobs.study.kernel import BEHAVIOURS, GAP_NAMES
from safro.statistics.estimate import Estimate
from safro.statistics.intervals import Interval
from safro_pipeline.analysis.study.result import BehaviourGroup, OutcomeGroup


def summarize_outcome_groups(sums: np.ndarray) -> dict[str, OutcomeGroup]:
    """Return the retained and the lost users' groups, from `StudySums.groups`."""
    groups = {}
    for name, by_gap in zip(("retained", "lost"), sums, strict=True):
        search_counts = by_gap[..., 0].sum(axis=1)
        reformulated, quick_switch, satisfaction = _estimate_means(by_gap.sum(axis=0))
        groups[name] = OutcomeGroup(
            searches=search_counts.sum(),
            reformulated=reformulated,
            quick_switch=quick_switch,
            satisfaction=satisfaction,
            gaps=dict(zip(GAP_NAMES, search_counts / max(1, search_counts.sum()), strict=True)),
        )
    return groups


def summarize_behaviours(sums: np.ndarray) -> dict[str, BehaviourGroup]:
    """Return a group per behaviour from `StudySums.behaviours`; none if no search has a click."""
    if not sums[len(BEHAVIOURS) // 2 :].any():
        return {}
    return {
        name: BehaviourGroup(searches=cells[:, 0].sum(), satisfaction=satisfaction, outcome=outcome)
        for name, cells in zip(BEHAVIOURS, sums, strict=True)
        for satisfaction, outcome in [_estimate_means(cells)]
    }


def _estimate_means(cells: np.ndarray) -> list[Interval | None]:
    """Return the mean of each sum in `cells` [BUCKETS, 1 + sums], whose first column counts."""
    counts, *totals = cells.T
    means = (Estimate.from_ratio(total, counts) for total in totals)
    return [mean.compute_interval() if mean.cluster_count > 1 else None for mean in means]
