"""The stored results of a comparison of two arms."""

from datetime import date

from pydantic import BaseModel

from safro.statistics.guardrails import GuardrailRule, OnlineStatus
from safro.statistics.intervals import Effect
from safro.statistics.metrics import get_feedback_metrics


class GuardrailCheck(BaseModel):
    """The evidence on one objective's feedback."""

    limit: float
    status: OnlineStatus
    max_risk: float | None = None  # None before format 3
    direction: int = 1

    @property
    def rule(self) -> GuardrailRule:
        return GuardrailRule(self.limit, self.max_risk or self.limit, self.direction)


class Assessment(BaseModel):
    """The comparison from the first day through `day`. A metric with too few users is absent."""

    day: date
    metrics: dict[str, Effect]
    guardrails: dict[str, GuardrailCheck]  # by objective

    @property
    def objectives(self) -> list[str]:
        """The objectives that have a guardrail or a metric, sorted."""
        names = {name.removesuffix("_per_user") for name in self.metrics}
        measured = {n for n in names if get_feedback_metrics(n).per_user.name in self.metrics}
        return sorted(measured | self.guardrails.keys())

    def list_guardrails(self, *statuses: OnlineStatus) -> list[str]:
        """Return the objectives whose guardrail has one of `statuses`."""
        return [name for name, check in self.guardrails.items() if check.status in statuses]
