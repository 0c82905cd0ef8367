"""The [quality] section."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from etl.schemas import TABLES
from safro.settings import SettingsSection

TableName = Literal[
    "events",
    "feedback",
    "activity",
    "rejects",
    "searches",
    "user_days",
    "labels",
    "history",
    "examples",
]


def list_columns(kwargs: Mapping[str, Any]) -> list[str]:
    """Return the columns that an expectation's `kwargs` name, including those of a condition."""

    def iter_names(node: Any) -> Iterator[Any]:
        for key, value in node.items() if isinstance(node, Mapping) else ():
            if key in ("column", "column_A", "column_B", "other_column"):
                yield value.get("name") if isinstance(value, Mapping) else value
            elif key == "column_list" and isinstance(value, list):
                yield from value
            elif key == "row_condition":
                yield from iter_names(value)
            elif key == "conditions" and isinstance(value, list):
                for condition in value:
                    yield from iter_names(condition)

    return sorted(set(map(str, iter_names(kwargs))))


class CustomExpectation(SettingsSection):
    """A Great Expectations expectation that the user adds to a table's suite."""

    table: TableName
    type: str
    kwargs: dict[str, Any] = {}
    name: str | None = None
    description: str | None = None
    severity: Literal["critical", "warning", "info"] = "critical"

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        columns = TABLES[self.table].columns
        for name in list_columns(self.kwargs):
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
    suites: dict[TableName, tuple[CustomExpectation, ...]] = Field(
        {}, description="By table, the path of a Great Expectations suite in JSON; `[]` removes it."
    )
    window_days: int = Field(
        7,
        ge=1,
        le=36_500,
        description="Custom expectations see this many days up to the newest labelled one, and "
        "every later day.",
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
