"""The stored results of a comparison of two arms."""

from datetime import date

from pydantic import BaseModel

from safro.statistics.guardrails import OnlineStatus
from safro.statistics.intervals import Effect


class GuardrailCheck(BaseModel):
    """The evidence on one objective's feedback."""

    limit: float
    status: OnlineStatus


class Assessment(BaseModel):
    """The comparison from the first day through `day`. A metric with too few users is absent."""

    day: date
    metrics: dict[str, Effect]
    guardrails: dict[str, GuardrailCheck]  # by objective

    def list_guardrails(self, *statuses: OnlineStatus) -> list[str]:
        """Return the objectives whose guardrail has one of `statuses`."""
        return [name for name, check in self.guardrails.items() if check.status in statuses]
