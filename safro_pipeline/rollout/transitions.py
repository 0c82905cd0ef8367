"""The transitions of a PromotionState. Each sets the allocation and records one event."""

import hashlib
from dataclasses import dataclass
from datetime import date

from safro.assignment import PRODUCTION, Allocation, Arm, ArmName
from safro.fusion_settings import FusionSettings
from safro.lake.promotion_state import EventType, PromotionEvent, PromotionState
from safro_pipeline.rollout.settings import RolloutSettings

_MAX_CANARY_THRESHOLD = 0.9  # the promoted model always keeps a control group


@dataclass
class StateEditor:
    """Changes `state` in place, as of the lake's newest day `through`. It does no I/O."""

    state: PromotionState
    through: date
    settings: RolloutSettings

    def set_initial_production(self, fusion: FusionSettings, is_named: bool) -> None:
        """Record the first production weights, or correct those that were only inferred."""
        state, inferred = self.state, self.state.production
        state.is_production_named = is_named
        if fusion != inferred:
            state.served = [fusion, *state.promoted_run_ids]
            reason = f"{fusion.describe_formula()}, {'as named' if is_named else 'from the log'}"
            if inferred or state.promoted:
                holdback, canary = self._draw_holdback(), self.find_arm("canary")
                self._record_change("production", state.promoted, reason, holdback, canary)
            else:
                self.record_event("production", reason)

    def deploy_production(self, fusion: FusionSettings) -> None:
        """Replace the production weights. Any canary ends, and the holdback is drawn again."""
        self.state.is_production_named = True
        if fusion == self.state.production:
            return
        if self.state.canary:
            self.end_canary("retire", "the production weights change")
        self.state.served.append(fusion)
        self.state.awaiting_approval = None
        reason = fusion.describe_formula()
        self._record_change("weights", self.state.promoted, reason, self._draw_holdback(), None)

    def promote_model(self, run_id: str, how: EventType, reason: str) -> None:
        """Serve `run_id` to all but the holdback. Any canary ends.

        A promoted canary keeps the holdback's users, and so its evidence against them.
        """
        holdback = self.find_arm("holdback") if self.state.canary == run_id else None
        if self.state.canary not in (None, run_id):
            self.end_canary("retire", f"{run_id} is promoted")
        if self.state.promoted != run_id:
            self.state.served.append(run_id)
        self.state.awaiting_approval, self.state.canary_needs_approval = None, False
        if not holdback or holdback.threshold != self.get_holdback_share():
            holdback = self._draw_holdback()
        self._record_change(how, run_id, reason, holdback, None)

    def roll_back_model(self, how: EventType, reason: str) -> None:
        """Serve the previous model, or the production weights. Any canary ends."""
        served = self.state.served
        self._withdraw_entry(
            max(i for i, e in enumerate(served) if isinstance(e, str)), how, reason
        )

    def roll_back_weights(self) -> None:
        """Undo the `deploy_production` that is the top of the stack. Any canary ends."""
        assert self.state.production
        reason = f"`safro rollback` withdrew the weights {self.state.production.describe_formula()}"
        self._withdraw_entry(-1, "rollback", reason)

    def withdraw_stale_models(self, change_day: date, reason: str) -> None:
        """Serve the production weights, and let training start at `change_day`.

        The models before the promoted one are older still, so no rollback returns to them.
        """
        state, promoted = self.state, self.state.promoted
        state.change_day, state.awaiting_approval = change_day, None
        if state.canary:
            self.end_canary(
                *(("retire", "its baseline is stale") if promoted else ("stale", reason))
            )
        if promoted:
            state.served = [entry for entry in state.served if not isinstance(entry, str)]
            self._record_change("stale", promoted, reason, None, None)

    def renew_holdback(self, reason: str) -> None:
        """Draw the holdback's users again, which restarts its test."""
        holdback, canary = self._draw_holdback(), self.find_arm("canary")
        self._record_change("holdback", self.state.promoted, reason, holdback, canary)

    def start_canary(self, run_id: str, reason: str, margin: float = 0.0) -> None:
        """Serve `run_id` to `rollout.canary_share` of users. An earlier canary ends.

        `margin` is its non-inferiority margin; see `PromotionState.canary_margin`.
        """
        if self.state.canary:
            self.end_canary("retire", f"{run_id} replaces it")
        threshold = min(self._get_threshold(self.settings.canary_share), _MAX_CANARY_THRESHOLD)
        salt = self._create_identifier("canary", run_id)
        canary = Arm(name="canary", model=run_id, salt=salt, threshold=threshold)
        self.state.awaiting_approval = None
        self.state.canary_needs_approval = self.settings.approval == "manual"
        self.state.canary_margin = margin
        self._record_change("canary", run_id, reason, self.find_arm("holdback"), canary)

    def ramp_canary(self, reason: str) -> None:
        """Raise the canary's share to `rollout.max_canary_share`, unless it is that high."""
        canary = self.find_arm("canary")
        threshold = min(self._get_threshold(self.settings.max_canary_share), 0.5)
        if canary and threshold > canary.threshold:
            canary = canary.model_copy(update={"threshold": threshold})
            self._record_change("ramp", canary.model, reason, self.find_arm("holdback"), canary)

    def end_canary(self, how: EventType, reason: str) -> None:
        """Return the canary's users to the promoted model."""
        run_id = self.state.canary
        if self.state.awaiting_approval == run_id:
            self.state.awaiting_approval = None
        self.state.canary_needs_approval = False
        self._record_change(how, run_id, reason, self.find_arm("holdback"), None)

    def record_event(self, how: EventType, reason: str) -> None:
        """Record an event that leaves the allocation as it is."""
        self._append_event(how, self.state.promoted, reason)

    def find_arm(self, name: ArmName) -> Arm | None:
        """Return the current allocation's arm `name`, or None."""
        return self.state.allocation.find_arm(name) if self.state.allocation else None

    def get_holdback_share(self) -> float:
        """Return the share of a holdback that is drawn now, which is 0 if none can be served."""
        return self.settings.holdback_share if self.state.promoted and self.state.production else 0

    def _withdraw_entry(self, index: int, how: EventType, reason: str) -> None:
        if self.state.canary:
            self.end_canary("abort", "its baseline is rolled back")
        del self.state.served[index]
        self.state.awaiting_approval = None
        self._record_change(how, self.state.promoted, reason, self._draw_holdback(), None)

    def _draw_holdback(self) -> Arm | None:
        if not (share := self.get_holdback_share()):
            return None
        salt = self._create_identifier("holdback", self.state.promoted)
        return Arm(name="holdback", model=PRODUCTION, salt=salt, threshold=share)

    def _get_threshold(self, share: float) -> float:
        """Return the share of the users outside the holdback that is `share` of all users."""
        holdback = self.find_arm("holdback")
        return round(share / (1 - (holdback.threshold if holdback else 0)), 6)

    def _create_identifier(self, prefix: str, run_id: str | None) -> str:
        """Return an id that is unique in the lake, and the same when its history is replayed."""
        number = len(self.state.changes) + 1
        digest = hashlib.sha256(f"{prefix} {number} {run_id} {self.through}".encode()).hexdigest()
        return f"{prefix}-{number}-{digest[:8]}"

    def _record_change(
        self,
        how: EventType,
        run_id: str | None,
        reason: str,
        holdback: Arm | None,
        canary: Arm | None,
    ) -> None:
        if not canary:
            self.state.canary_margin = 0.0
        self.state.allocation = Allocation(
            allocation_id=self._create_identifier("allocation", run_id),
            default_model=self.state.promoted or PRODUCTION,
            arms=tuple(arm for arm in (holdback, canary) if arm),
        )
        self._append_event(how, run_id, reason)

    def _append_event(self, how: EventType, run_id: str | None, reason: str) -> None:
        self.state.changes.append(
            PromotionEvent(
                how=how,
                run_id=run_id,
                through=self.through,
                reason=reason,
                allocation=self.state.allocation,
            )
        )
