"""The result of `safro study`, as the lake stores it."""

from datetime import date
from typing import Literal

from pydantic import BaseModel

from etl.settings import LabelSettings
from safro.statistics.intervals import Interval

STUDY_FILE = "study.json"
STUDY_FORMAT = 2

StudyVerdict = Literal["predicts", "predicts_via_activity", "reversed", "no_gain", "inconclusive"]


class Contribution(BaseModel):
    """What the label adds to a model that predicts the outcome without it."""

    gain: Interval  # the share of that model's squared error that it removes, on held-out users
    slope: Interval  # of the outcome, as the label goes from 0 to 1
    ceiling: float  # the largest gain that the slope's interval allows


class LabelVariant(BaseModel):
    """The label with one setting changed."""

    setting: str
    value: bool | float
    current: bool
    mean: float
    correlation: float | None  # the paper's criterion; None if a term is constant
    gain: Interval
    change: Interval  # of the gain, from the lake's own label


class OutcomeGroup(BaseModel):
    """The searches of user-days that were followed by a return in the outcome days, or by none."""

    searches: int
    reformulated: Interval | None
    quick_switch: Interval | None
    satisfaction: Interval | None
    gaps: dict[str, float]  # shares of the searches


class BehaviourGroup(BaseModel):
    """The searches with one of BEHAVIOURS."""

    searches: int
    satisfaction: Interval | None
    outcome: Interval | None  # the share of the outcome days on which their user is active


class Study(BaseModel):
    format_version: int = STUDY_FORMAT
    labels: LabelSettings
    verdict: StudyVerdict
    reason: str
    through: date
    first_day: date
    last_day: date
    outcome_days: tuple[int, int]  # after the search's day
    users: int
    user_days: int
    explained: dict[str, float]  # held-out R squared, by the model's inputs
    beyond_prior: Contribution  # given prior activity and next-day return
    beyond_all: Contribution  # given also the activity on all the days that the label sees
    groups: dict[str, OutcomeGroup]
    behaviours: dict[str, BehaviourGroup] = {}  # empty if the log has no clicks
    variants: list[LabelVariant]
