"""The [study] section."""

from typing import Annotated

from pydantic import Field

from safro.settings import SettingsSection

Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]


class StudySettings(SettingsSection):
    outcome_days: int = Field(
        21, ge=1, le=365, description="Days of the outcome, after the last day that a label sees."
    )
    min_gain: float = Field(
        0.001, gt=0, lt=1, description="Smallest share of the squared error that counts as a gain."
    )
    click_feedback: str = Field("click", description="The feedback column that holds clicks.")
    alphas: tuple[Share, ...] = Field(
        (0, 0.25, 0.5, 0.75, 1), max_length=10, description="Up to 10 values of `labels.alpha`."
    )
    quantiles: tuple[Share, ...] = Field(
        (0.2, 0.4, 0.6, 0.8), max_length=10, description="Up to 10 values of `labels.quantile`."
    )
    temperatures: tuple[Positive, ...] = Field(
        (0.25, 0.5, 1, 2, 4), max_length=10, description="Up to 10 values of `labels.temperature`."
    )
