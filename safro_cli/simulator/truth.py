"""Measuring a policy against the simulator's hidden truth."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog

from safro.fusion import Fusion, rank_candidates
from safro_cli.simulator.base import SHOWN, BaseWorld, Requests
from safro_cli.simulator.serving import create_fixed_policy
from safro_cli.simulator.sessions import Serve, simulate_sessions


class ClosedLoopMetrics(NamedTuple):
    satisfaction: float  # the mean probability that a search satisfies
    retention: float  # the share of a day's users who search the next day
    clicks: float  # per search
    watch_time: float  # minutes per search; 0 in a shop


def closed_loop(
    world: BaseWorld, serve: Serve, users: int, days: int, seed: int
) -> ClosedLoopMetrics:
    """Return the true metrics of `users` new users who are served for `days` days."""
    is_active = np.zeros((days, users), bool)
    sums, search_count = Counter[str](), 0
    for round_ in simulate_sessions(world, serve, users, days, seed):
        is_active[round_.requests.day, round_.requests.user] = True
        amounts = round_.feedback | {"satisfaction": round_.satisfaction}
        sums.update({name: values.sum() for name, values in amounts.items()})
        search_count += len(round_.shown)
    return ClosedLoopMetrics(
        satisfaction=float(sums["satisfaction"] / search_count),
        retention=float((is_active[:-1] & is_active[1:]).sum() / is_active[:-1].sum()),
        clicks=float(sums["click"] / search_count),
        watch_time=float(sums["watch_time"] / search_count),
    )


class Yardstick:
    """True metrics on one fixed sample of new users' searches on `day`, or on `requests`.

    The reference is an oracle that picks among the actions for each true segment (intent and
    device). A policy that also reads the candidates can exceed it.
    """

    def __init__(
        self,
        world: BaseWorld,
        searches: int = 10_000,
        seed: int = 0,
        day: int = 0,
        requests: Requests | None = None,
    ) -> None:
        self._world, self._fusion = world, Fusion(world.fusion)
        self._requests = requests or world.sample_requests(searches, seed, day)
        self._production = self.compute_metrics(create_fixed_policy(fusion=world.fusion))
        self.logging = self._production["satisfaction"]  # under the production weights

    @property
    def reachable(self) -> float:
        """The oracle's satisfaction with no guardrails."""
        return self.compute_reachable(max_loss=1)

    @property
    def best_fixed(self) -> list[float]:
        """The one action with the highest satisfaction."""
        return self._fusion.actions.weights[self._segment_sums[0].sum(axis=0).argmax()].tolist()

    def compute_metrics(self, serve: Serve) -> dict[str, float]:
        """Return the mean satisfaction, and each objective's expected feedback per search."""
        metrics = self._evaluate_rankings(np.array(serve(self._requests).orders))
        return {name: float(values.mean()) for name, values in metrics.items()}

    def compute_guardrail_changes(self, serve: Serve) -> dict[str, float]:
        """Return each feedback metric's change relative to the production weights."""
        _, *metrics = self.compute_metrics(serve).items()
        return {name: value / self._production[name] - 1 for name, value in metrics}

    def compute_reachable(self, max_loss: float) -> float:
        """Return the oracle's satisfaction if no feedback metric may lose over `max_loss`."""
        satisfaction, *amounts = self._segment_sums
        segment_count, action_count = satisfaction.shape
        _, *production_amounts = self._production.values()
        solution = linprog(
            -satisfaction.ravel(),
            A_ub=-np.reshape(amounts, (len(amounts), -1)),
            b_ub=-(1 - max_loss) * np.array(production_amounts),
            A_eq=np.eye(segment_count).repeat(action_count, axis=1),
            b_eq=np.ones(segment_count),
        )
        return -solution.fun if solution.success else self.logging

    def satisfaction(self, serve: Serve) -> float:
        """Return the mean probability that a search satisfies."""
        return self.compute_metrics(serve)["satisfaction"]

    def share_of_gain(self, serve: Serve, max_loss: float = 1) -> float:
        """Return the gain over the production weights, as a share of the oracle's."""
        return self.convert_to_share(self.satisfaction(serve), max_loss)

    def convert_to_share(self, satisfaction: float, max_loss: float = 1) -> float:
        """Return `share_of_gain` of a policy whose mean satisfaction is `satisfaction`."""
        return (satisfaction - self.logging) / (self.compute_reachable(max_loss) - self.logging)

    @cached_property
    def _segment_sums(self) -> np.ndarray:
        """[metrics, segments, actions]: each segment's contribution to the mean, per action."""
        terms = self._fusion.compute_terms(self._requests.scores)
        segments = self._requests.segment
        sums = [
            [np.bincount(segments, values) for values in self._evaluate_rankings(orders).values()]
            for orders in (rank_candidates(terms, w) for w in self._fusion.actions.weights)
        ]
        return np.transpose(sums, (1, 2, 0)) / len(segments)

    def _evaluate_rankings(self, orders: np.ndarray) -> dict[str, np.ndarray]:
        rankings = orders[:, :SHOWN]
        return {
            "satisfaction": self._world.compute_satisfaction(self._requests, rankings),
            **self._world.compute_expected_feedback(self._requests, rankings),
        }
