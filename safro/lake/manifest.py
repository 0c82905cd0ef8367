"""manifest.json, which names the published version of each table. Writing it publishes a run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from typing import Any

from pydantic import BaseModel, ConfigDict

from safro.errors import LakeNotFoundError
from safro.fusion_settings import FusionSettings
from safro.lake import layout, storage
from safro.lake.example_records import ExampleDay, ExampleLayout, Readiness
from safro.lake.feedback_records import FeedbackDay
from safro.lake.records import read_record

LAKE_FORMAT = 3
SATISFACTION_BINS = 20

# A weight vector dominates with this share of the events, and this multiple of the runner-up's.
_DOMINANT_SHARE, _DOMINANT_RATIO = 0.25, 3
_FREQUENT_SHARE = 0.01

type WeightOrders = dict[int, tuple[str, ...]]  # by length: the objectives of unnamed weights


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class ArmRequests(_Record):
    """The number of requests that one model served under one allocation, as logged."""

    rollout: str | None
    model: str
    requests: int


class DayStats(_Record):
    """Totals of one day's searches. Those after `automated` exclude automated user-days."""

    users: int = 0
    searches: int = 0
    last_request_us: int = 0  # epoch microseconds; a chain of repeats may end on a later day
    thin: bool = False
    arms: tuple[ArmRequests, ...] = ()  # most requests first; none if the log names no model
    automated: int = 0  # searches
    reformulated: int = 0
    quick_switches: int = 0
    labelled: int = 0  # searches whose retention, and so satisfaction, is known
    retained: int = 0
    satisfaction_sum: float = 0.0
    satisfaction_histogram: tuple[int, ...] = (0,) * SATISFACTION_BINS


class Accounting(_Record):
    """The outcome of each row of one input: read = kept + duplicate + rejected."""

    read: int = 0
    kept: int = 0
    duplicate: int = 0
    rejected: dict[str, int] = {}  # by reason
    # Of a log: the kept rows by search, keystroke, repeat, conflict and waiting.
    outcomes: dict[str, int] = {}


class UnterminatedRow(_Record):
    """A stored row whose line ended its file, with no line break: the file may have grown since."""

    file_size: int
    head_digest: str  # of the file's first bytes
    tail_digest: str  # of its last bytes
    table: str
    day: date | None
    time_us: int | None
    row_hash: int


class Manifest(_Record):
    """The published state of a lake."""

    format_version: int = LAKE_FORMAT
    tables: dict[str, int] = {}
    through: date | None = None
    settings: dict[str, Any] = {}  # timezone and labels define the labels; fusion is a default
    relatedness: str | None = None  # fingerprint of the vectors behind `reformulated`
    objectives: tuple[str, ...] = ()  # the score columns that the log has had
    # Events by weight vector, most frequent first. A vector is a mapping if the log names it.
    weight_counts: tuple[tuple[tuple[float, ...] | dict[str, float], int], ...] = ()
    other_weight_count: int = 0  # events with a weight vector that `weight_counts` omits
    weight_orders: WeightOrders = {}  # see `get_weight_orders`
    rescalings: dict[str, date] = {}  # by score: the last day that may have its previous scale
    event_days: dict[date, int] = {}  # rows in `events`, including days after `through`
    days: dict[date, DayStats] = {}
    day_revisions: dict[str, dict[str, int]] = {}  # see `get_day_revision`
    ingest: dict[str, Accounting] = {}  # the last run's "log", "feedback" and "activity"
    unterminated_rows: tuple[UnterminatedRow, ...] = ()  # oldest first
    feedback_match_rate: float | None = None  # of the days in the last run's feedback
    feedback_outcomes: dict[str, dict[str, int]] = {}  # of those days; see ObjectiveDay
    feedback_days: dict[str, FeedbackDay] = {}  # see `get_feedback_day`
    examples_source: str | None = None  # digest of all that `examples` was built from
    example_days: dict[date, ExampleDay] = {}
    example_layouts: dict[int, ExampleLayout] = {}  # by the first version that has each
    readiness: Readiness | None = None  # of the newest events; None if the log has no scores
    expired: dict[int, str] = {}  # versions of `examples` whose files are gone, and why
    forget_pending: bool = False  # files with forgotten users' rows remain to be deleted
    forget_kept_examples: tuple[int, ...] = ()  # old versions of `examples` that it must spare

    @property
    def weight_objectives(self) -> tuple[str, ...]:
        """The objectives of the most frequent vector that the log names; empty if it names none."""
        return next((tuple(w) for w, _ in self.weight_counts if isinstance(w, dict)), ())

    @property
    def weighted_event_count(self) -> int:
        """The number of events that have a valid weight vector."""
        return sum(count for _, count in self.weight_counts) + self.other_weight_count

    @property
    def history_features(self) -> tuple[str, ...]:
        """The feature columns of the published `history`, which is built with `examples`."""
        return self.get_example_layout(self.tables.get("examples", 0)).history_features

    def get_weight_orders(self, objectives: Sequence[str] = ()) -> WeightOrders:
        """Return the names of weights that are logged without them, once `objectives` are fused.

        Such weights follow the `fusion.objectives` of their length. After the first training,
        that list can be reordered, but a list with other names no longer replaces it.
        """
        orders = dict(self.weight_orders)
        for names in filter(None, (self.settings.get("fusion", {}).get("objectives"), objectives)):
            if "examples" not in self.tables or set(orders.get(len(names), names)) == set(names):
                orders[len(names)] = tuple(names)
        return orders

    def count_weights(self, objectives: Sequence[str]) -> Counter[tuple[float, ...]]:
        """Return the events by vector, in the order of `objectives`, with 0 for an unused one.

        The empty vector counts those whose weights have other or unknown objectives.
        """
        orders, counts = self.get_weight_orders(objectives), Counter[tuple[float, ...]]()
        for weights, count in self.weight_counts:
            if not isinstance(weights, dict):
                weights = dict(zip(orders.get(len(weights), ()), weights, strict=False))
            used = {name for name, weight in weights.items() if weight}
            fits = used and used <= set(objectives)
            counts[tuple(weights.get(name, 0.0) for name in objectives) if fits else ()] += count
        return counts

    def find_dominant_weights(self, objectives: Sequence[str]) -> tuple[float, ...]:
        """Return the vector of `count_weights` that clearly dominates, or else the empty one."""
        (weights, count), *others = self.count_weights(objectives).most_common(2) or [((), 0)]
        next_count = others[0][1] if others else 0
        min_count = max(_DOMINANT_RATIO * next_count, _DOMINANT_SHARE * self.weighted_event_count)
        return weights if count >= min_count else ()

    def get_rescaling_day(self, objectives: Iterable[str]) -> date:
        """Return the last day that may have a previous scale of `objectives`, or `date.min`."""
        return max((self.rescalings.get(name, date.min) for name in objectives), default=date.min)

    def complete_fusion(self, fusion: FusionSettings) -> FusionSettings:
        """Return `fusion` with the log's production and logged weights, where it names none."""
        counts = self.count_weights(fusion.objectives).most_common()
        min_count = _FREQUENT_SHARE * self.weighted_event_count
        fusion = fusion.with_default_weights(self.find_dominant_weights(fusion.objectives))
        return fusion.with_logged_weights(vector for vector, count in counts if count >= min_count)

    @property
    def feedback_objectives(self) -> list[str]:
        """The objectives that the `feedback` table has a column for, sorted."""
        return sorted({name for day in self.feedback_days.values() for name in day.objectives})

    def get_feedback_day(self, day: date | None) -> FeedbackDay:
        """Return the record of the feedback of `day`, or of that with no time if it is None."""
        return self.feedback_days.get(str(day)) or FeedbackDay()

    def list_day_revisions(self, table: str, first_day: date, last_day: date) -> list[int]:
        """Return `get_day_revision` of each day in the inclusive range."""
        offsets = range((last_day - first_day).days + 1)
        return [self.get_day_revision(table, first_day + timedelta(days=n)) for n in offsets]

    def get_day_revision(self, table: str, day: date | None) -> int:
        """Return a number that grows whenever a run rewrites or adds rows of `day` in `table`.

        Compaction does not change it. A `day` of None stands for the rows that have no time.
        """
        return self.day_revisions.get(table, {}).get(str(day), 0)

    def get_example_layout(self, version: int) -> ExampleLayout:
        """Return the layout of `version` of `examples`; that of the settings if none is stored."""
        if first_versions := [first for first in self.example_layouts if first <= version]:
            return self.example_layouts[max(first_versions)]
        return ExampleLayout(objectives=self.settings.get("fusion", {}).get("objectives", ()))

    @classmethod
    def find(cls, lake: str) -> Manifest | None:
        """Return the manifest of the lake at `lake`, or None if it has none."""
        return read_record(cls, storage.join_path(lake, layout.MANIFEST_FILE), LAKE_FORMAT)

    @classmethod
    def read(cls, lake: str) -> Manifest:
        """Return the manifest of the lake at `lake`, or raise LakeNotFoundError."""
        manifest = cls.find(lake)
        if manifest is None:
            raise LakeNotFoundError(f"There is no lake at {lake}. `safro label LOG` creates one.")
        return manifest

    def write(self, lake: str) -> None:
        """Replace the manifest of the lake at `lake` atomically."""
        storage.write_bytes(
            storage.join_path(lake, layout.MANIFEST_FILE), self.model_dump_json().encode()
        )

    def with_changes(self, **changes: Any) -> Manifest:
        """Return a copy with the fields in `changes` replaced."""
        return self.model_copy(update=changes)
