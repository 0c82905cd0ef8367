"""What every simulated world has: users, requests, and the hidden truth about a ranking."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from safro.fusion_settings import FusionSettings

SHOWN = 10  # ranked results on a page
DEVICE_COUNT = 3
TRAIT_COUNT = 4


class Behaviour(NamedTuple):
    """What a user does after a search. Pairs are (if unsatisfied, if satisfied)."""

    reformulation_probability: float  # if unsatisfied
    quick_switch_probabilities: tuple[float, float]  # that a new need follows within minutes
    continuation_logits: tuple[float, float]  # added to the user's log-odds of a new need


@dataclass(frozen=True)
class Users:
    """One value per user."""

    device: np.ndarray
    is_chinese: np.ndarray
    age_days: np.ndarray
    activity_logit: np.ndarray  # of searching on a day
    continuation_logit: np.ndarray  # of searching once more
    mean_pause_s: np.ndarray  # between needs
    satisfaction_bias: np.ndarray  # log-odds, whatever is shown
    preference_noise: np.ndarray  # [users, traits], which no logged column reveals


@dataclass(frozen=True)
class Requests:
    """At most one search per user. A ranker may read the first five fields; the rest is hidden."""

    queries: list[str]
    contexts: list[dict[str, str | float]]
    scores: np.ndarray  # [requests, candidates, objectives]
    day: int
    user: np.ndarray  # indices into Users
    segment: np.ndarray  # intent and device
    satisfaction_bias: np.ndarray
    traits: np.ndarray  # [requests, candidates, traits]
    utility: np.ndarray  # [requests, candidates]
    ad_position: np.ndarray  # of a pinned result with no scores; 0 if there is none

    @property
    def positions(self) -> np.ndarray:
        """The page position [requests, SHOWN] of each ranked result, around the pinned one."""
        ranks, pinned = np.arange(1, SHOWN + 1), self.ad_position[:, None]
        return ranks + ((pinned > 0) & (ranks >= pinned))


class BaseWorld(ABC):
    """A search engine's users and items. `rankings` are candidate indices, best first."""

    fusion: FusionSettings  # the formula and weights in production
    behaviour: Behaviour

    def create_users(self, count: int, rng: np.random.Generator) -> Users:
        """Return `count` random users."""
        bias = rng.normal(0, 0.6, count)
        return Users(
            device=rng.choice(DEVICE_COUNT, count, p=(0.4, 0.35, 0.25)),
            is_chinese=rng.random(count) < 0.4,
            age_days=rng.exponential(300, count).round(),
            activity_logit=rng.normal(-0.2, 1.0, count) + 0.5 * bias,
            continuation_logit=rng.normal(0, 0.7, count),
            mean_pause_s=rng.lognormal(np.log(1500), 0.5, count),
            satisfaction_bias=bias,
            preference_noise=rng.normal(0, 0.15, (count, TRAIT_COUNT)),
        )

    def sample_requests(self, count: int, seed: int, day: int = 0) -> Requests:
        """Return one search each by `count` new users."""
        rng = np.random.default_rng(seed)
        users, needs = self.create_users(count, rng), self.sample_needs(count, rng)
        return self.create_requests(users, np.arange(count), needs, np.zeros(count, int), day, rng)

    @abstractmethod
    def sample_needs(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return integers [count, k] that describe what each user searches for."""

    @abstractmethod
    def sample_next_needs(
        self, needs: np.ndarray, is_quick: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return needs [count, k] on other topics than `needs`."""

    @abstractmethod
    def create_requests(
        self,
        users: Users,
        user_indices: np.ndarray,
        needs: np.ndarray,
        attempts: np.ndarray,
        day: int,
        rng: np.random.Generator,
    ) -> Requests:
        """Return a request for each need. `attempts` counts its earlier, failed searches."""

    @abstractmethod
    def compute_satisfaction(self, requests: Requests, rankings: np.ndarray) -> np.ndarray:
        """Return the probability [requests] that `rankings` [requests, SHOWN] satisfy."""

    @abstractmethod
    def compute_expected_feedback(
        self, requests: Requests, rankings: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return each objective's expected feedback [requests], summed over the page."""

    @abstractmethod
    def sample_feedback(
        self, requests: Requests, rankings: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return each objective's feedback [requests, SHOWN], and the ad's in one more column."""

    def condition_on_feedback(
        self,
        satisfaction: np.ndarray,
        requests: Requests,
        rankings: np.ndarray,
        feedback: dict[str, np.ndarray],
    ) -> np.ndarray:
        """Return the probability `satisfaction` given `feedback`, on which it does not depend."""
        return satisfaction


def gather_shown(values: np.ndarray, rankings: np.ndarray) -> np.ndarray:
    """Return candidates' `values` [requests, n, ...] in ranked order: [requests, SHOWN, ...]."""
    return values[np.arange(len(values))[:, None], rankings]
