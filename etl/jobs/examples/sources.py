"""What each day of `examples` is built from. Digests of it tell which days are out of date."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta

from etl.feedback.rules import FeedbackRules
from etl.jobs.examples.history import get_history_window
from etl.schemas import EVENTS, LABELS, USER_DAYS
from etl.settings import ExampleSettings
from safro.digest import digest_values
from safro.fusion_settings import FusionSettings
from safro.history import HISTORY_FEATURES
from safro.lake.example_records import ExampleLayout
from safro.lake.manifest import Manifest, WeightOrders

_BUILD_VERSION = 3  # increment it when the same inputs give other examples
_ONE_DAY = timedelta(days=1)

type DayRange = tuple[date, date]  # inclusive


@dataclass(frozen=True)
class ExampleSources:
    """The published lake, and the settings that `examples` and `history` depend on."""

    manifest: Manifest
    settings: ExampleSettings
    fusion: FusionSettings
    feedback: FeedbackRules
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

    def digest_day(self, day: date) -> str:
        """Return a digest of the inputs and settings of the examples of `day`."""
        return digest_values(
            _BUILD_VERSION,
            [
                (name, self.fusion.get_transform(name), self.fusion.scales.get(name, 1.0))
                for name in self.fusion.objectives
            ],
            sorted(self.weight_orders.values()),
            self.manifest.list_day_revisions(EVENTS.name, day, day + _ONE_DAY),
            self._digest_feedback(day),
            self.manifest.get_day_revision(LABELS.name, day),
            self._digest_history(self.get_history_days(day)),
            self.settings.history_lag_days,
        )

    def digest_all(self) -> str:
        """Return a digest that changes whenever `examples` or `history` may be out of date."""
        return digest_values(
            [(d, self.digest_day(d)) for d in self.list_days()],
            self.through,
            self._digest_history(get_history_window(self.through)),
        )

    def _digest_feedback(self, day: date) -> str:
        """Only feedback that joins a request of `day` changes it, however long the window is."""
        rules, records = self.feedback, self.manifest.feedback_days.values()
        separate = [name for name in self.fusion.objectives if name in rules.last_mature_days]
        return digest_values(
            [rules.get_aggregation(name) for name in self.fusion.objectives],
            [(n, rules.get_window_s(n), day <= rules.get_last_mature_day(n)) for n in separate],
            sum(record.request_day_hashes.get(day, 0) for record in records),
        )

    def _digest_history(self, days: DayRange) -> str:
        digests = sorted(i for i in self.user_feature_digests.items() if days[0] <= i[0] <= days[1])
        return digest_values(
            self.manifest.list_day_revisions(USER_DAYS.name, *days),
            self.user_feature_names,
            digests,
        )
