"""What the manifest records about the `feedback` table. No record holds an id or an amount."""

from collections import Counter
from collections.abc import Mapping
from datetime import date

from pydantic import BaseModel


class AmountCounts(BaseModel):
    """The items of requests that have a value of one objective."""

    items: int = 0
    ambiguous_items: int = 0  # that have several different values

    def __add__(self, other: AmountCounts) -> AmountCounts:
        ambiguous_items = self.ambiguous_items + other.ambiguous_items
        return AmountCounts(items=self.items + other.items, ambiguous_items=ambiguous_items)


class ObjectiveDay(BaseModel):
    """One objective's non-zero values in the feedback of one day."""

    outcomes: dict[str, int] = {}  # by the lower-case name of a MatchOutcome
    lag_counts: dict[int, int] = {}  # of the matched values, by the days since their request's day
    amounts: AmountCounts = AmountCounts()

    def __add__(self, other: ObjectiveDay) -> ObjectiveDay:
        return ObjectiveDay(
            outcomes=_add_counts(self.outcomes, other.outcomes),
            lag_counts=_add_counts(self.lag_counts, other.lag_counts),
            amounts=self.amounts + other.amounts,
        )


class FeedbackDay(BaseModel):
    """The feedback that happened on one day, joined to its requests."""

    source: str = ""  # digest of the windows, and of the revisions of its inputs
    rows: int = 0
    matched_rows: int = 0
    request_day_hashes: dict[date, int] = {}  # a sum over the matched rows, by their request's day
    objectives: dict[str, ObjectiveDay] = {}

    def __add__(self, other: FeedbackDay) -> FeedbackDay:
        return FeedbackDay(
            rows=self.rows + other.rows,
            matched_rows=self.matched_rows + other.matched_rows,
            request_day_hashes=_add_counts(self.request_day_hashes, other.request_day_hashes),
            objectives={
                name: self.objectives.get(name, ObjectiveDay())
                + other.objectives.get(name, ObjectiveDay())
                for name in sorted({*self.objectives, *other.objectives})
            },
        )


def _add_counts[Key: (str, int, date)](
    first: Mapping[Key, int], second: Mapping[Key, int]
) -> dict[Key, int]:
    return dict(sorted((Counter(first) + Counter(second)).items()))
