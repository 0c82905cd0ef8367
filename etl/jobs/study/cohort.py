"""The days that the study can use, and the spans over which it counts a user's activity."""

from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np

from etl.days import to_day_number
from etl.jobs.study.settings import StudySettings
from etl.settings import LabelSettings
from safro.errors import InsufficientDataError
from safro.lake.manifest import Manifest

_WARM_UP_DAYS = 7  # the log's first days have too little prior activity


@dataclass(frozen=True)
class Cohort:
    first_day: date
    last_day: date
    through: date
    spans: dict[str, tuple[int, int]]  # first and last day, relative to a search's day
    valid_days: np.ndarray  # the sorted numbers of the days that are not thin

    @classmethod
    def from_manifest(
        cls, manifest: Manifest, labels: LabelSettings, settings: StudySettings
    ) -> Cohort:
        """Return the cohort of a lake, or raise InsufficientDataError if it has too few days."""
        horizon_days = labels.horizon_days
        follow_up_days = horizon_days + settings.outcome_days
        valid_days = sorted(day for day, stats in manifest.days.items() if not stats.thin)
        through = manifest.through
        day_count = (through - valid_days[0]).days + 1 if valid_days and through else 0
        if not through or day_count <= follow_up_days:
            raise InsufficientDataError(
                f"The study needs at least {follow_up_days + 1} complete days, and this lake has "
                f"{day_count}. Label {follow_up_days + 1 - day_count} more"
                + (", or lower study.outcome_days." if day_count > horizon_days + 1 else ".")
            )
        usable_days = day_count - follow_up_days
        return cls(
            first_day=valid_days[0] + timedelta(days=min(_WARM_UP_DAYS, usable_days // 2)),
            last_day=valid_days[0] + timedelta(days=usable_days - 1),
            through=through,
            spans={
                "today": (0, 0),
                "week": (-6, 0),
                "month": (-27, 0),
                "past": (-day_count, 0),
                "horizon": (1, horizon_days),
                "outcome": (horizon_days + 1, follow_up_days),
            },
            valid_days=np.array([to_day_number(day) for day in valid_days]),
        )

    def mark_included(self, days: np.ndarray) -> np.ndarray:
        """Return bool [n]: whether searches on each of the day numbers `days` are studied."""
        is_within = (days >= to_day_number(self.first_day)) & (days <= to_day_number(self.last_day))
        return is_within & (self.count_in_span(self.valid_days, days, "outcome") > 0)

    def count_in_span(self, event_days: np.ndarray, days: np.ndarray, span: str) -> np.ndarray:
        """Return int [n]: how many of the sorted `event_days` fall in each of `days`' `span`."""
        first, last = self.spans[span]
        stop = np.searchsorted(event_days, days + last, side="right")
        return stop - np.searchsorted(event_days, days + first)
