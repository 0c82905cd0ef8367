"""The guardrail rule of the off-policy gate, rollouts and experiments.

A change is (new - baseline) / |baseline|, so a rise is positive whatever the baseline's sign.
"""

from typing import Literal, NamedTuple

from safro.statistics.intervals import Effect, Interval

OffPolicyStatus = Literal["passed", "unproved", "exceeded", "broken", "off"]
OnlineStatus = Literal["passed", "unproved", "suspect", "violated"]


class GuardrailRule(NamedTuple):
    """An objective passes if its estimated change per search is within `limit`, and its one-sided
    95% bound excludes a loss of `max_risk`. A loss is a change against `direction`."""

    limit: float
    max_risk: float
    direction: int = 1  # -1 if less is better

    @property
    def is_off(self) -> bool:
        return self.limit >= 1

    def check_off_policy(
        self, estimate: float, change: Interval | None, worst_bound: float | None
    ) -> OffPolicyStatus:
        """Return `broken` if `change` shows a loss beyond the limit, and `exceeded` if only
        `estimate` does.

        `worst_bound` is the change's one-sided 95% bound on the side of a loss: the upper one if
        less is better. A log without exploration gives no `change` or `worst_bound`.
        """
        if self.is_off:
            return "off"
        if self._is_violated(change, change):
            return "broken"
        if estimate * self.direction < -self.limit:
            return "exceeded"
        is_bounded = worst_bound is not None and worst_bound * self.direction >= -self.max_risk
        return "passed" if is_bounded else "unproved"

    def check_online(self, per_search: Effect | None, per_user: Effect | None) -> OnlineStatus:
        """Return `violated` if the sequential bounds show a loss beyond the limits, and `suspect`
        if only the fixed-horizon bounds do."""
        if not (per_search and per_user):
            return "unproved"
        if self._is_violated(per_search.sequential_bounds, per_user.sequential_bounds):
            return "violated"
        # A control near 0, as for a rare refund, bounds no relative change, but the difference.
        best_gain = (per_user.difference * self.direction).high
        if not per_user.sequential_bounds and best_gain < -self.max_risk * abs(per_user.control):
            return "violated"
        change = per_search.fixed_horizon_bounds
        if self._is_violated(change, per_user.fixed_horizon_bounds):
            return "suspect"
        return "passed" if self.is_passed(change) else "unproved"

    def is_passed(self, change: Interval | None) -> bool:
        """Return whether `change` is within `limit` and excludes a loss of `max_risk`."""
        gain = change and change * self.direction
        return bool(gain and gain.value >= -self.limit and gain.low >= -self.max_risk)

    def _is_violated(self, per_search: Interval | None, per_user: Interval | None) -> bool:
        """A loss per search counts only with such an estimate per assigned user, because
        additional searches dilute feedback without losing any."""
        if not (per_search and per_user):
            return False
        per_search, per_user = per_search * self.direction, per_user * self.direction
        return per_user.high < -self.max_risk or max(per_search.high, per_user.value) < -self.limit
