"""The guardrail rule of the off-policy gate, rollouts and experiments. Changes are relative."""

from typing import Literal, NamedTuple

from safro.statistics.intervals import Effect, Interval

OffPolicyStatus = Literal["passed", "unproved", "exceeded", "broken", "off"]
OnlineStatus = Literal["passed", "unproved", "suspect", "violated"]


class GuardrailRule(NamedTuple):
    """An objective passes if its estimated change per search is within `limit`, and its one-sided
    95% bound excludes a loss of `max_risk`."""

    limit: float
    max_risk: float

    @property
    def is_off(self) -> bool:
        return self.limit >= 1

    def check_off_policy(
        self, estimate: float, change: Interval | None, lower_bound: float | None
    ) -> OffPolicyStatus:
        """Return `broken` if `change` shows a loss beyond the limit, and `exceeded` if only
        `estimate` does. A log without exploration gives no `change` or `lower_bound`."""
        if self.is_off:
            return "off"
        if self._is_violated(change, change):
            return "broken"
        if self._is_passed(estimate, lower_bound):
            return "passed"
        return "exceeded" if estimate < -self.limit else "unproved"

    def check_online(self, per_search: Effect | None, per_user: Effect | None) -> OnlineStatus:
        """Return `violated` if the sequential bounds show a loss beyond the limits, and `suspect`
        if only the fixed-horizon bounds do."""
        if not (per_search and per_user):
            return "unproved"
        if self._is_violated(per_search.sequential_bounds, per_user.sequential_bounds):
            return "violated"
        change = per_search.fixed_horizon_bounds
        if self._is_violated(change, per_user.fixed_horizon_bounds):
            return "suspect"
        return "passed" if change and self._is_passed(change.value, change.low) else "unproved"

    def _is_passed(self, estimate: float, lower_bound: float | None) -> bool:
        return estimate >= -self.limit and lower_bound is not None and lower_bound >= -self.max_risk

    def _is_violated(self, per_search: Interval | None, per_user: Interval | None) -> bool:
        """A loss per search counts only with such an estimate per assigned user, because
        additional searches dilute feedback without losing any."""
        if not (per_search and per_user):
            return False
        return per_user.high < -self.max_risk or max(per_search.high, per_user.value) < -self.limit
