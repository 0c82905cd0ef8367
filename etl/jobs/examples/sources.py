"""What each day of `examples` is built from. Digests of it tell which days are out of date."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from etl.feedback import CLOCK_SKEW_S
from etl.jobs.examples.history import get_history_window
from etl.schemas import EVENTS, FEEDBACK, LABELS, USER_DAYS, Table
from etl.settings import ExampleSettings
from safro.digest import digest_values
from safro.fusion_settings import FusionSettings
from safro.history import HISTORY_FEATURES
from safro.lake.example_records import ExampleLayout
from safro.lake.manifest import Manifest, WeightOrders

_BUILD_VERSION = 2  # increment it when the same inputs give other examples
_ONE_DAY = timedelta(days=1)

type DayRange = tuple[date, date]  # inclusive


@dataclass(frozen=True)
class ExampleSources:
    """The published lake, and the settings that `examples` and `history` depend on."""

    manifest: Manifest
    settings: ExampleSettings
    fusion: FusionSettings
    attribution_window_s: float
    timezone: str
    user_feature_names: tuple[str, ...] = ()
    user_feature_digests: Mapping[date, str] = field(default_factory=dict)  # of each day's rows

    @property
    def layout(self) -> ExampleLayout:
        features = (*HISTORY_FEATURES, *self.user_feature_names)
        return ExampleLayout(objectives=self.fusion.objectives, history_features=features)

    @property
    def weight_orders(self) -> WeightOrders:
        return self.manifest.get_weight_orders(self.fusion.objectives)

    @property
    def through(self) -> date:
        assert self.manifest.through is not None
        return self.manifest.through

    @property
    def first_day(self) -> date:
        """The start of the training window, which holds one scale of each objective."""
        rescaling_day = self.manifest.get_rescaling_day(self.fusion.objectives)
        return max(self.through - timedelta(days=self.settings.days), rescaling_day) + _ONE_DAY

    def list_days(self) -> list[date]:
        """Return the days in the training window that have labelled searches."""
        days = self.manifest.days.items()
        return sorted(day for day, stats in days if day >= self.first_day and stats.labelled)

    def get_history_days(self, day: date) -> DayRange:
        """Return the days of `user_days` that give the history features of `day`'s searches."""
        return get_history_window(day - timedelta(days=self.settings.history_lag_days))

    def get_feedback_days(self, day: date) -> DayRange:
        """Return the days on which feedback for a request of `day` can be timed."""
        return self._extend_day(day, CLOCK_SKEW_S, self.attribution_window_s)

    def get_competing_days(self, day: date) -> DayRange:
        """Return the days whose requests may take that feedback instead, by reusing an id."""
        window_s = self.attribution_window_s
        first_day, last_day = self._extend_day(day, CLOCK_SKEW_S + window_s, window_s)
        return first_day, max(last_day, day + _ONE_DAY)

    def digest_day(self, day: date, untimed_feedback_hash: int = 0) -> str:
        """Return a digest of the inputs and settings of the examples of `day`."""
        feedback_revisions = self._list_revisions(FEEDBACK, self.get_feedback_days(day))
        has_feedback = FEEDBACK.name in self.manifest.tables
        event_days = self.get_competing_days(day) if has_feedback else (day, day + _ONE_DAY)
        return digest_values(
            _BUILD_VERSION,
            [
                (name, self.fusion.get_transform(name), self.fusion.scales.get(name, 1.0))
                for name in self.fusion.objectives
            ],
            sorted(self.weight_orders.values()),
            self._list_revisions(EVENTS, event_days),
            (feedback_revisions, untimed_feedback_hash, self.attribution_window_s, self.timezone),
            self.manifest.get_day_revision(LABELS.name, day),
            self._digest_history(self.get_history_days(day)),
            self.settings.history_lag_days,
        )

    def digest_all(self) -> str:
        """Return a digest that changes whenever `examples` or `history` may be out of date."""
        untimed_revision = self.manifest.get_day_revision(FEEDBACK.name, None)
        return digest_values(
            [(d, self.digest_day(d)) for d in self.list_days()],
            # Any request can make feedback with no time ambiguous.
            untimed_revision and (untimed_revision, self.manifest.day_revisions.get(EVENTS.name)),
            self.through,
            self._digest_history(get_history_window(self.through)),
        )

    def _digest_history(self, days: DayRange) -> str:
        digests = sorted(i for i in self.user_feature_digests.items() if days[0] <= i[0] <= days[1])
        return digest_values(
            self._list_revisions(USER_DAYS, days), self.user_feature_names, digests
        )

    def _extend_day(self, day: date, before_s: float, after_s: float) -> DayRange:
        """Return the days from `before_s` before the start of `day` to `after_s` after its end."""
        zone = ZoneInfo(self.timezone)
        start, end = (datetime.combine(d, time(), zone).timestamp() for d in (day, day + _ONE_DAY))
        first = datetime.fromtimestamp(start - before_s, zone)
        last = datetime.fromtimestamp(end + after_s - 1e-6, zone)
        return first.date(), last.date()

    def _list_revisions(self, table: Table, days: DayRange) -> list[int]:
        first_day, last_day = days
        return [
            self.manifest.get_day_revision(table.name, first_day + timedelta(days=offset))
            for offset in range((last_day - first_day).days + 1)
        ]
