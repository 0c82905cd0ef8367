"""Validation results as a lake stores them. Importing this does not load Great Expectations."""

from datetime import date, datetime

from pydantic import BaseModel, ConfigDict, Field

from safro.lake import storage


class ExpectationResult(BaseModel):
    """The result of one expectation. It holds no text of any row."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    table: str
    name: str
    type: str
    success: bool
    observed: float | None
    min_value: float | None = Field(alias="least")
    max_value: float | None = Field(alias="most")
    error: str | None = None  # the error class, if the expectation could not be evaluated
    columns: tuple[str, ...] = ()
    row_count: int | None = None  # if set, `observed` is how many of these rows are unexpected
    observed_text: str | None = None  # a day, or column types
    is_critical: bool = True  # otherwise a failure is only reported

    def __str__(self) -> str:
        subject = " on ".join(filter(None, [self.type, ", ".join(self.columns)]))
        return f"{self.table}.{self.name} ({subject}): {self.describe_outcome()}"

    def describe_outcome(self) -> str:
        """Return what was observed and, for a number, the expected range."""
        if self.error:
            return f"could not be evaluated, {self.error}"
        if self.row_count is not None and self.observed is not None:
            return f"unexpected in {self.observed:,.0f} of {self.row_count:,} rows"
        if self.observed is None:
            text = f"observed {self.observed_text or 'no number'}"
        else:
            text = f"observed {self.observed:,.9g}"
        low, high = self.min_value, self.max_value
        if low is not None and high is not None:
            return f"{text}, expected {low:,.9g}" + ("" if low == high else f" to {high:,.9g}")
        if low is not None:
            return f"{text}, expected at least {low:,.9g}"
        return text if high is None else f"{text}, expected at most {high:,.9g}"


class ValidationRecord(BaseModel):
    """quality/<stage>.json: the results of one command's validation."""

    at: datetime
    through: date | None
    success: bool  # whether every critical expectation passed
    results: list[ExpectationResult]


def read_validation(lake: str, stage: str) -> ValidationRecord | None:
    """Return the newest results of a stage (label, examples, forget or check), if it has run."""
    location = storage.join_path(lake, "quality", f"{stage}.json")
    if not storage.path_exists(location):
        return None
    return ValidationRecord.model_validate_json(storage.read_bytes(location))


def write_validation(lake: str, stage: str, record: ValidationRecord) -> None:
    """Write quality/<stage>.json, and a dated copy under quality/past."""
    for name in (f"past/{record.at:%Y%m%dT%H%M%S}-{stage}.json", f"{stage}.json"):
        storage.write_json(storage.join_path(lake, "quality", name), record.model_dump(mode="json"))
