"""The result of `safro experiment`, as the lake stores it."""

from datetime import date
from typing import Literal

from pydantic import BaseModel

from safro.statistics.intervals import Effect, Interval
from safro_pipeline.analysis.sequential.results import GuardrailCheck

EXPERIMENT_FILE = "experiment.json"
EXPERIMENT_FORMAT = 3
LAST_DAYS = 7
WATCH_TIME = "watch_time"  # another key for `<experiment.watch_time>_per_user`

ExperimentVerdict = Literal["better", "worse", "inconclusive", "invalid"]


class ArmComparison(BaseModel):
    """One arm against the control. A metric or day with too few users is left out."""

    arm: str
    verdict: ExperimentVerdict
    reason: str
    metrics: dict[str, Effect]
    last_days: dict[str, Effect]  # the same over the last LAST_DAYS days that each is known
    retention_gap: dict[date, Interval]  # each day alone: fixed-horizon, without CUPED
    guardrails: dict[str, GuardrailCheck] = {}


class SampleRatio(BaseModel):
    """The chi-squared test of the arms' sizes against the intended split."""

    users: dict[str, int]
    expected_shares: dict[str, float]
    p_value: float
    mismatch: bool


class Readout(BaseModel):
    """experiment.json. The defaults describe format 1."""

    format_version: int = EXPERIMENT_FORMAT
    start: date
    end: date
    control: str
    primary_metric: str = "retention"
    objectives: list[str] = []  # that have feedback
    sample_ratio: SampleRatio
    users_found: dict[str, int] = {}  # assigned users with a search in the test, by arm
    users_in_several_arms: int = 0
    # Users by first exposure day and arm, for each period with its own split; empty if constant.
    exposure_periods: dict[date, dict[str, int]] = {}
    comparisons: list[ArmComparison]
