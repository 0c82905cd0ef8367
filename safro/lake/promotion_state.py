"""promotion.json: the deployment record. It holds what is served to whom, and every change of it.

One atomic write replaces the whole state, so a reader never sees half of a change.
"""

from datetime import UTC, date, datetime
from itertools import pairwise
from typing import Any, Literal

from pydantic import BaseModel, Field, field_serializer

from safro.assignment import Allocation, ArmName
from safro.fusion_settings import FusionSettings

PROMOTION_FORMAT = 3

EventType = Literal[
    "production",  # the production weights were first inferred or named
    "weights",  # by `safro promote --weights`
    "evaluation",  # promoted on the off-policy verdict
    "manual",  # promoted by `safro promote`
    "rollout",  # promoted on the canary's evidence
    "rollback",  # by `safro rollback`
    "auto_rollback",  # on the holdback's evidence of harm
    "stale",  # the model or canary `run_id` was withdrawn by the staleness monitor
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
    """The promoted model, the production weights, the allocation of users, and their history."""

    format_version: int = PROMOTION_FORMAT
    # A stack of promoted run ids and production weights. The last of each kind is in force.
    served: list[str | FusionSettings] = []
    is_production_named: bool = False  # if not, the weights were inferred from the log
    held: bool = False  # after `safro rollback`, nothing is served automatically
    production_weights: tuple[float, ...] = Field(default=(), exclude=True)  # formats 1 and 2
    changes: list[PromotionEvent] = []
    # Each list of objectives that was deployed, oldest first. They give an array its meaning.
    score_layouts: list[tuple[str, ...]] = []
    allocation: Allocation | None = None  # None: every user gets the promoted model
    awaiting_approval: str | None = None  # the run that `safro promote` takes by default
    canary_needs_approval: bool = False  # the canary started under rollout.approval = "manual"
    # If positive, the canary may lose this much satisfaction against the promoted model.
    canary_margin: float = 0.0
    change_day: date | None = None  # training starts here, since a model went stale by this day

    @property
    def promoted_run_ids(self) -> list[str]:
        """The promoted run, last, after those that rollbacks would serve."""
        return [entry for entry in self.served if isinstance(entry, str)]

    @property
    def promoted(self) -> str | None:
        return next(reversed(self.promoted_run_ids), None)

    @property
    def previous(self) -> str | None:
        return next(reversed(self.promoted_run_ids[:-1]), None)

    @property
    def production(self) -> FusionSettings | None:
        """The fusion and the weights that serve without a model, or None if they are unknown."""
        return next((e for e in reversed(self.served) if isinstance(e, FusionSettings)), None)

    @property
    def is_production_final(self) -> bool:
        """Whether only `safro promote --weights` may change the production weights."""
        has_served_model = any(change.run_id for change in self.changes)
        return bool(self.production) and (self.is_production_named or has_served_model)

    @property
    def canary(self) -> str | None:
        """The run id of the canary."""
        arm = self.allocation and self.allocation.find_arm("canary")
        return arm.model if arm else None

    @property
    def referenced_run_ids(self) -> set[str]:
        """The runs that are served, or that a rollback or an approval would serve."""
        return set(filter(None, (*self.promoted_run_ids, self.canary, self.awaiting_approval)))

    @property
    def stale_run_ids(self) -> set[str | None]:
        """The runs that the monitor withdrew. Serving one again by hand overrules it."""
        return {change.run_id for change in self.changes if change.how == "stale"}

    def find_withdrawn_models(self, cutoff: datetime) -> set[str | None]:
        """Return the models of each allocation that was replaced after `cutoff`."""
        return {
            model
            for change, following in pairwise(self.changes)
            if following.at > cutoff
            for model in (change.allocation.models if change.allocation else [change.run_id])
        }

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

    @field_serializer("served")
    def _dump_served(self, served: list[str | FusionSettings]) -> list[Any]:
        """Leave out unset keys, since the default of `action_space` depends on the weights."""
        return [e if isinstance(e, str) else e.model_dump(exclude_unset=True) for e in served]
