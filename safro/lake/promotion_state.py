"""promotion.json: what is served to whom, and every change of it.

One atomic write replaces the whole state, so a reader never sees half of a change.
"""

from datetime import UTC, date, datetime
from typing import Literal

from pydantic import BaseModel, Field

from safro.assignment import PRODUCTION, Allocation, ArmName

PROMOTION_FORMAT = 2

EventType = Literal[
    "evaluation",  # promoted on the off-policy verdict
    "manual",  # promoted by `safro promote`
    "rollout",  # promoted on the canary's evidence
    "rollback",  # by `safro rollback`
    "auto_rollback",  # on the holdback's evidence of harm
    "lift",
    "canary",  # a canary started
    "ramp",
    "abort",  # a canary was withdrawn for harm, or by hand
    "retire",  # a canary was withdrawn for lack of traffic or of a gain
    "holdback",  # a holdback started, was drawn again, or ended
]


class PromotionEvent(BaseModel):
    """One change. After a rollback or a lift, `run_id` is the model that is promoted then."""

    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    how: EventType
    run_id: str | None
    through: date | None = None  # the lake's newest day at the change; None in format 1
    reason: str = ""
    allocation: Allocation | None = None  # in force after the change


class PromotionState(BaseModel):
    """The promoted model, the allocation of users, and their history."""

    format_version: int = PROMOTION_FORMAT
    served: list[str] = []  # a stack: the promoted run is last, and a rollback pops it
    held: bool = False  # after `safro rollback`, nothing is served automatically
    production_weights: tuple[float, ...] = ()  # as they were before any model was served
    changes: list[PromotionEvent] = []
    allocation: Allocation | None = None  # None: every user gets the promoted model
    awaiting_approval: str | None = None  # the run that `safro promote` takes by default
    canary_needs_approval: bool = False  # the canary started under rollout.approval = "manual"
    # If positive, the canary need only exclude this loss of satisfaction, not show a gain.
    canary_margin: float = 0.0

    @property
    def promoted(self) -> str | None:
        return self.served[-1] if self.served else None

    @property
    def previous(self) -> str | None:
        return self.served[-2] if len(self.served) > 1 else None

    @property
    def canary(self) -> str | None:
        """The run id of the canary."""
        arm = self.allocation and self.allocation.find_arm("canary")
        return arm.model if arm else None

    @property
    def referenced_run_ids(self) -> set[str]:
        """The runs that are served, or that a rollback or an approval would serve."""
        run_ids = (*self.served, self.canary, self.awaiting_approval)
        return {run_id for run_id in run_ids if run_id and run_id != PRODUCTION}

    def list_arm_changes(self, name: ArmName) -> list[PromotionEvent]:
        """Return the changes since the users of arm `name` were drawn, oldest first.

        The list is empty if the current allocation has no such arm.
        """
        current = self.allocation and self.allocation.find_arm(name)
        if not current:
            return []
        return [
            change
            for change in self.changes
            if change.allocation
            and (arm := change.allocation.find_arm(name))
            and arm.salt == current.salt
        ]
