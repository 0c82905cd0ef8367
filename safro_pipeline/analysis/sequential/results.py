"""The stored results of a comparison of two arms."""

from datetime import date
from typing import Literal

from pydantic import BaseModel

from training.evaluation.records import Interval

GuardrailStatus = Literal["passed", "unproved", "suspect", "violated"]


class Effect(BaseModel):
    """One metric in both arms. The means are plain; the intervals are adjusted by CUPED."""

    control: float
    treatment: float
    difference: Interval  # a confidence sequence, except in format 1
    fixed_horizon: Interval | None = None  # of the difference; valid for a single look
    relative: Interval | None = None  # a confidence sequence; None if the control may be 0
    # Of the relative change too. Each end is a one-sided 95% bound.
    sequential_bounds: Interval | None = None
    fixed_horizon_bounds: Interval | None = None


class GuardrailCheck(BaseModel):
    """The evidence on one objective's feedback; see `guardrails.check_guardrail`."""

    limit: float
    status: GuardrailStatus


class Assessment(BaseModel):
    """The comparison from the first day through `day`. A metric with too few users is absent."""

    day: date
    metrics: dict[str, Effect]
    guardrails: dict[str, GuardrailCheck]  # by objective

    def list_guardrails(self, *statuses: GuardrailStatus) -> list[str]:
        """Return the objectives whose guardrail has one of `statuses`."""
        return [name for name, check in self.guardrails.items() if check.status in statuses]
