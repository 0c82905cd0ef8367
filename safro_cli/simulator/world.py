"""The default simulated world: a short-video search engine."""

import numpy as np
from scipy.special import expit

from safro.fusion_settings import FusionSettings
from safro_cli.simulator import queries
from safro_cli.simulator.base import (
    SHOWN,
    TRAIT_COUNT,
    BaseWorld,
    Behaviour,
    Requests,
    Users,
    gather_shown,
)

OBJECTIVES = ("click", "long_play", "watch_time", "relevance")
PRODUCTION_WEIGHTS = (0.4, 0.2, 0.2, 0.2)
EXAMINATION = 1 / np.arange(1, SHOWN + 1) ** 0.8  # the probability that a position is looked at

# An item has four hidden traits, each of which one objective's score estimates with noise.
APPEAL, DEPTH, LENGTH, RELEVANCE = range(TRAIT_COUNT)
_TRAIT_CORRELATION = np.array(
    [[1, -0.25, -0.2, 0], [-0.25, 1, 0.3, 0.1], [-0.2, 0.3, 1, 0], [0, 0.1, 0, 1]]
)
_SCORE_NOISE = 0.5
_LONG_PLAY_MINUTES, _SHORT_PLAY_MINUTES = 1.5, 0.15

INTENTS = {  # the utility of each trait
    "amusement": (0.9, -0.1, -0.4, 0.2),
    "tutorial": (-0.4, 0.9, 0.3, 0.4),
    "lookup": (-0.2, 0.0, -0.2, 1.0),
    "viewing": (0.0, 0.2, 0.9, 0.2),
    "review": (-0.3, 0.6, -0.1, 0.6),
}
DEVICES = {  # what the device adds to it
    "ios": (0.1, 0.0, -0.2, 0.0),
    "android": (0.0, 0.2, -0.1, 0.0),
    "tv": (-0.1, 0.0, 0.6, -0.2),
}


def compute_true_satisfaction(bias: np.ndarray, utility: np.ndarray) -> np.ndarray:
    """Return the probability [...] that results with `utility` [..., SHOWN] satisfy."""
    return expit(bias + 1.5 * utility @ (EXAMINATION / EXAMINATION.sum()))


class World(BaseWorld):
    """World 0 has the preferences above. Any other number perturbs them and the intents' shares."""

    fusion = FusionSettings(objectives=OBJECTIVES, production_weights=PRODUCTION_WEIGHTS)
    behaviour = Behaviour(0.6, (0.1, 0.1), (-0.6, 0.6))

    def __init__(self, number: int = 0, candidates: int = 20) -> None:
        self._candidate_count = candidates
        rng, spread = np.random.default_rng(number), 0.3 if number else 0.0
        by_intent = np.array(list(INTENTS.values())) + rng.normal(0, spread, (len(INTENTS), 4))
        by_device = np.array(list(DEVICES.values())) + rng.normal(0, spread / 2, (len(DEVICES), 4))
        self._preferences = by_intent[:, None] + by_device
        shares = np.exp(rng.normal(0, spread, len(INTENTS)))
        self._intent_shares = shares / shares.sum()

    def sample_needs(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return [count, 4]: intent, topic, qualifier and template."""
        return np.column_stack(
            [
                rng.choice(len(INTENTS), count, p=self._intent_shares),
                queries.sample_zipf(queries.TOPICS, count, rng),
                queries.sample_zipf(queries.QUALIFIERS, count, rng),
                rng.integers(queries.TEMPLATES, size=count),
            ]
        )

    def sample_next_needs(
        self, needs: np.ndarray, is_quick: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return needs on other topics. Where `is_quick`, the two queries share no word."""
        result = self.sample_needs(len(needs), rng)
        for column, (size, must_differ) in enumerate(
            [(len(INTENTS), is_quick), (queries.TOPICS, True), (queries.QUALIFIERS, is_quick)]
        ):
            is_equal = must_differ & (result[:, column] == needs[:, column])
            offsets = rng.integers(1, size, is_equal.sum())
            result[is_equal, column] = (needs[is_equal, column] + offsets) % size
        return result

    def create_requests(
        self,
        users: Users,
        user_indices: np.ndarray,
        needs: np.ndarray,
        attempts: np.ndarray,
        day: int,
        rng: np.random.Generator,
    ) -> Requests:
        shape = (len(user_indices), self._candidate_count, TRAIT_COUNT)
        traits = rng.standard_normal(shape) @ np.linalg.cholesky(_TRAIT_CORRELATION).T
        estimates = traits + _SCORE_NOISE * rng.standard_normal(shape)
        scores = expit(estimates + np.array([-0.5, -0.5, 0, 0.5]))
        scores[..., LENGTH] = np.exp(0.5 * estimates[..., LENGTH] - 0.7)  # in minutes
        intent, device, device_names = needs[:, 0], users.device[user_indices], list(DEVICES)
        preferences = self._preferences[intent, device] + users.preference_noise[user_indices]
        ages = (users.age_days[user_indices] + day).tolist()
        return Requests(
            queries=queries.format_queries(users.is_chinese[user_indices], needs, attempts),
            contexts=[
                {"device": device_names[index], "age_days": age}
                for index, age in zip(device.tolist(), ages, strict=True)
            ],
            scores=scores.astype(np.float32),
            day=day,
            user=user_indices,
            segment=intent * len(DEVICES) + device,
            satisfaction_bias=users.satisfaction_bias[user_indices],
            traits=traits,
            utility=np.einsum("rnt,rt->rn", traits, preferences),
            ad_position=np.zeros(len(user_indices), int),
        )

    def compute_satisfaction(self, requests: Requests, rankings: np.ndarray) -> np.ndarray:
        utility = gather_shown(requests.utility, rankings)
        return compute_true_satisfaction(requests.satisfaction_bias, utility)

    def compute_expected_feedback(
        self, requests: Requests, rankings: np.ndarray
    ) -> dict[str, np.ndarray]:
        click, long_play, length = _compute_response(requests, rankings)
        minutes = length * (_LONG_PLAY_MINUTES * long_play + _SHORT_PLAY_MINUTES * (1 - long_play))
        amounts = {"click": click, "long_play": click * long_play, "watch_time": click * minutes}
        return {name: values.sum(axis=1) for name, values in amounts.items()}

    def sample_feedback(
        self, requests: Requests, rankings: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        click_probability, long_play_probability, length = _compute_response(requests, rankings)
        click = rng.random(rankings.shape) < click_probability
        long_play = click & (rng.random(rankings.shape) < long_play_probability)
        minutes = length * np.where(long_play, _LONG_PLAY_MINUTES, _SHORT_PLAY_MINUTES) * click
        amounts = {"click": click, "long_play": long_play, "watch_time": minutes}
        return {name: np.pad(values, [(0, 0), (0, 1)]) for name, values in amounts.items()}


def _compute_response(
    requests: Requests, rankings: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return P(click), P(long play | click) and the relative length, each [requests, SHOWN]."""
    traits = gather_shown(requests.traits, rankings)
    # A click depends on the cover, before the user knows the item's utility.
    click = EXAMINATION * expit(1.2 * traits[..., APPEAL] + 0.4 * traits[..., RELEVANCE] - 1)
    long_play = expit(1.2 * gather_shown(requests.utility, rankings) - 0.5)
    return click, long_play, np.exp(0.5 * traits[..., LENGTH])
