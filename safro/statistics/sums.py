"""The input of the analysis: an arm's sums by day and user bucket, whatever the log's size."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from safro.statistics.metrics import FEEDBACK_PREFIX


@dataclass(frozen=True)
class ArmSums:
    """Columns by name, each [days, buckets].

    `current` holds what the arm's users did on each day. `prior` holds, for each day, the
    pre-period totals of the users who are assigned on that day: the covariates of CUPED.
    """

    current: Mapping[str, np.ndarray]
    prior: Mapping[str, np.ndarray]

    @property
    def objectives(self) -> list[str]:
        """The objectives that have a feedback column, sorted."""
        columns = (name for name in self.current if name.startswith(FEEDBACK_PREFIX))
        return sorted(name.removeprefix(FEEDBACK_PREFIX) for name in columns)

    def select_days(self, days: slice) -> ArmSums:
        """Return the sums of the day indices `days`."""
        return ArmSums(
            {name: sums[days] for name, sums in self.current.items()},
            {name: sums[days] for name, sums in self.prior.items()},
        )
