"""What users do, day by day: search, click, reformulate, pause, and return or not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from safro import Decisions
from safro_cli.simulator.base import SHOWN, BaseWorld, Requests, Users

DAY_S = 86_400
_MAX_ROUND_SIZE = 20_000  # bounds memory, however many users there are

type Serve = Callable[[Requests], Decisions]


@dataclass(frozen=True)
class Round:
    """At most one search per user, with what was shown and the user's response."""

    requests: Requests
    objectives: tuple[str, ...]
    second: np.ndarray  # of the day
    decisions: Decisions
    shown: np.ndarray  # [requests, SHOWN] candidate indices
    feedback: dict[str, np.ndarray]  # [requests, SHOWN + 1]; the last column is the pinned ad's
    satisfaction: np.ndarray  # the true probability
    satisfied: np.ndarray


def create_session_rng(seed: int) -> np.random.Generator:
    """Return the generator of `simulate_sessions`, whose first draws create the users."""
    return np.random.default_rng([seed, 1])


def simulate_sessions(
    world: BaseWorld, serve: Serve, users: int, days: int, seed: int
) -> Iterator[Round]:
    """Yield the rounds of a closed loop, in day order. The users depend on `seed` alone."""
    rng = create_session_rng(seed)
    population = world.create_users(users, rng)
    experience = np.zeros(users)  # a decaying mean of recent days' outcomes, from -1 to 1
    for day in range(days):
        active_probability = expit(population.activity_logit + 1.5 * experience)
        active = np.flatnonzero(rng.random(users) < active_probability)
        outcome_sums, search_counts = np.zeros(users), np.zeros(users)
        for start in range(0, len(active), _MAX_ROUND_SIZE):
            user_indices = active[start : start + _MAX_ROUND_SIZE]
            for round_ in _simulate_day(world, serve, population, user_indices, day, rng):
                outcome_sums[round_.requests.user] += np.where(round_.satisfied, 1, -1)
                search_counts[round_.requests.user] += 1
                yield round_
        experience *= 0.9
        experience[active] *= 0.6
        experience[active] += 0.4 * outcome_sums[active] / search_counts[active]


def _simulate_day(
    world: BaseWorld,
    serve: Serve,
    users: Users,
    user_indices: np.ndarray,
    day: int,
    rng: np.random.Generator,
) -> Iterator[Round]:
    behaviour, count = world.behaviour, len(user_indices)
    second = rng.uniform(0.25, 0.85, count) * DAY_S
    needs, attempts = world.sample_needs(count, rng), np.zeros(count, int)
    while count := len(user_indices):
        requests = world.create_requests(users, user_indices, needs, attempts, day, rng)
        round_ = _simulate_round(world, requests, serve, second, rng)
        yield round_
        satisfied = round_.satisfied
        reformulates = ~satisfied & (rng.random(count) < behaviour.reformulation_probability)
        logit = np.take(behaviour.continuation_logits, satisfied)
        continues = rng.random(count) < expit(users.continuation_logit[user_indices] + logit)
        is_quick = rng.random(count) < np.take(behaviour.quick_switch_probabilities, satisfied)
        mean_pause_s = users.mean_pause_s[user_indices] * np.where(satisfied, 1, 2.5)
        pause_s = 330 + rng.exponential(mean_pause_s)
        second = second + np.where(reformulates | is_quick, rng.uniform(5, 120, count), pause_s)
        next_needs = world.sample_next_needs(needs, is_quick, rng)
        needs = np.where(reformulates[:, None], needs, next_needs)
        attempts = np.where(reformulates, attempts + 1, 0)
        is_active = (reformulates | continues) & (second < DAY_S)
        user_indices, second = user_indices[is_active], second[is_active]
        needs, attempts = needs[is_active], attempts[is_active]


def _simulate_round(
    world: BaseWorld, requests: Requests, serve: Serve, second: np.ndarray, rng: np.random.Generator
) -> Round:
    decisions = serve(requests)
    shown = np.array(decisions.orders)[:, :SHOWN]
    feedback = world.sample_feedback(requests, shown, rng)
    satisfaction = world.compute_satisfaction(requests, shown)
    probability = world.condition_on_feedback(satisfaction, requests, shown, feedback)
    return Round(
        requests=requests,
        objectives=world.fusion.objectives,
        second=second,
        decisions=decisions,
        shown=shown,
        feedback=feedback,
        satisfaction=satisfaction,
        satisfied=rng.random(len(shown)) < probability,
    )
