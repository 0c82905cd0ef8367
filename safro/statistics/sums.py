"""The input of the analysis: an arm's sums by day and user bucket, whatever the log's size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from safro.statistics.metrics import FEEDBACK_PREFIX, RatioMetric, list_metrics


@dataclass(frozen=True)
class ArmSums:
    """Columns by name, each [days, buckets].

    `current` holds what the arm's users did on each day. `prior` holds, for each day, the
    pre-period totals of the users who are assigned on that day: the covariates of CUPED.
    """

    current: Mapping[str, np.ndarray]
    prior: Mapping[str, np.ndarray]

    @classmethod
    def from_weighted(cls, parts: Sequence[ArmSums], weights: np.ndarray) -> ArmSums:
        """Return the weighted total of `parts`. `weights` is [parts], or [parts, days, 1]."""

        def add_columns(columns: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
            pairs = list(zip(columns, weights, strict=True))
            return {name: np.sum([p[name] * w for p, w in pairs], axis=0) for name in columns[0]}

        return cls(add_columns([p.current for p in parts]), add_columns([p.prior for p in parts]))

    @property
    def objectives(self) -> list[str]:
        """The objectives that have a feedback column, sorted."""
        columns = (name for name in self.current if name.startswith(FEEDBACK_PREFIX))
        return sorted(name.removeprefix(FEEDBACK_PREFIX) for name in columns)

    @property
    def metrics(self) -> list[RatioMetric]:
        """The metrics that have columns. Feedback in the log itself has no match rate."""
        metrics = list_metrics(self.objectives)
        return [m for m in metrics if m.numerator in self.current and m.denominator in self.current]

    def list_known_days(self, metric: RatioMetric) -> list[int]:
        """Return the indices of the days on which the denominator of `metric` is not 0."""
        return np.flatnonzero(np.any(self.current.get(metric.denominator, [[]]), axis=1)).tolist()

    def select_days(self, days: slice | list[int]) -> ArmSums:
        """Return the sums of the day indices `days`."""
        return ArmSums(
            {name: sums[days] for name, sums in self.current.items()},
            {name: sums[days] for name, sums in self.prior.items()},
        )
