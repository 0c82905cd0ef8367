"""The [experiment] section."""

from pydantic import Field

from etl.settings import FileSettings
from safro.settings import SettingsSection


class ExperimentSettings(SettingsSection):
    """How `safro experiment` reads out an A/B test."""

    assignments: FileSettings = Field(
        FileSettings(), description="How to read the assignment table, with the keys of [input]."
    )
    primary_metric: str = Field(
        "active_days", description="The key of the metric that decides the verdict."
    )
    watch_time: str = Field(
        "watch_time", description="The objective that the metric `watch_time` adds up."
    )
    mismatch_p: float = Field(
        0.001, gt=0, lt=1, description="The significance level of the sample-ratio check."
    )
    pre_period_days: int = Field(
        28, ge=0, le=365, description="Days before the start that CUPED uses. 0 turns it off."
    )
    max_overlap_share: float = Field(
        0.1,
        ge=0,
        le=1,
        description="Largest share of users who may be in several arms. Their first one counts.",
    )
