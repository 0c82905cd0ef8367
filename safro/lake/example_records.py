"""What the manifest records about `examples` and readiness. No record holds a query or an id."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict

from safro.history import HISTORY_FEATURES
from safro.lake.feedback_records import AmountCounts

ExclusionCause = Literal[
    "conflict",
    "no_candidates",
    "invalid_score",
    "missing_score",
    "missing_item_id",
    "invalid_position",
    "nothing_shown",
]


class _ExampleRecord(BaseModel):
    model_config = ConfigDict(frozen=True)


class Exclusion(_ExampleRecord):
    """Searches that cannot be trained on. Each is counted under its first cause only."""

    cause: ExclusionCause
    column: str  # of the log
    search_count: int


class ExampleDay(_ExampleRecord):
    """How one day of `examples` was built, which tells a later run what it must rewrite."""

    source: str = ""  # digest of the settings and of the revisions of its inputs
    feedback_names: tuple[str, ...] = ()  # the feedback columns that its events have
    example_count: int = 0
    exclusions: tuple[Exclusion, ...] = ()


class ExampleLayout(_ExampleRecord):
    """The names of the elements of the packed arrays in `examples`."""

    objectives: tuple[str, ...]
    history_features: tuple[str, ...] = HISTORY_FEATURES  # the team's own features follow these


class FormulaSuggestion(_ExampleRecord):
    """[fusion] settings that replay more of the log than the configured ones."""

    objectives: tuple[str, ...]
    transforms: dict[str, str]
    replay_rate: float


class Readiness(_ExampleRecord):
    """Whether a sample of the log's requests can be trained on."""

    request_count: int
    is_sample: bool  # False if these are all of the log's requests
    usable_count: int
    exclusions: tuple[Exclusion, ...]
    invalid_score_counts: dict[str, int]  # by objective: values outside its transform's domain
    transforms: dict[str, str]  # by objective, as configured
    pinned_count: int  # usable requests with a pinned slot
    is_shown_only: bool  # no usable request has a candidate that was not shown
    explored_count: int  # usable requests with a propensity under 1
    replay_rate: float | None  # None if no usable request has known weights
    suggestion: FormulaSuggestion | None
    amounts: dict[str, AmountCounts] = {}  # of the log's own feedback columns, by objective


def merge_exclusions(exclusions: Iterable[Exclusion]) -> tuple[Exclusion, ...]:
    """Return the totals of `exclusions` by cause and column, largest first."""
    counts: Counter[tuple[ExclusionCause, str]] = Counter()
    for exclusion in exclusions:
        counts[exclusion.cause, exclusion.column] += exclusion.search_count
    return tuple(
        Exclusion(cause=cause, column=column, search_count=count)
        for (cause, column), count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    )
