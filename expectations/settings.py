"""The [quality] section."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from etl.schemas import TABLES
from safro.settings import SettingsSection


class CustomExpectation(SettingsSection):
    """A Great Expectations expectation that the user adds to a table's suite."""

    table: Literal[
        "events", "feedback", "activity", "rejects", "searches", "user_days", "labels", "examples"
    ]
    type: str
    kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        columns = TABLES[self.table].columns
        named = [self.kwargs[k] for k in ("column", "column_A", "column_B") if k in self.kwargs]
        if isinstance(column_list := self.kwargs.get("column_list"), list):
            named += column_list
        for name in map(str, named):
            if name.partition(".")[0].lower() not in columns:
                raise ValueError(
                    f"{self.type} names the column {name!r}, but the columns of {self.table} are "
                    f"{', '.join(columns)}"
                )
        return self


class QualitySettings(SettingsSection):
    expectations: tuple[CustomExpectation, ...] = Field(
        (), description="Custom expectations, each with `table`, `type` and `kwargs`."
    )
    history_days: int = Field(
        28, ge=3, le=365, description="Days that the drift check compares the newest day with."
    )
    min_history_days: int = Field(
        3, ge=2, description="A metric with fewer days of history is not checked for drift."
    )
    max_deviations: float = Field(
        5.0, gt=0, description="Drift threshold, in robust standard deviations from the median."
    )
    min_change: float = Field(
        0.1, ge=0, description="Smallest change, relative to the median, that counts as drift."
    )
