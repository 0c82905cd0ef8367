"""The simulated worlds of the model benchmarks, by name, and a lake of each.

A name is KIND-NUMBER, such as `shop-2`. The defaults were tuned on the worlds numbered 0 only.
"""

from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import expit

from etl.tables.lake import Lake
from safro_cli.simulator.base import (
    SHOWN,
    TRAIT_COUNT,
    BaseWorld,
    Behaviour,
    Requests,
    gather_shown,
)
from safro_cli.simulator.log import write_log
from safro_cli.simulator.serving import create_fixed_policy
from safro_cli.simulator.sessions import simulate_sessions
from safro_cli.simulator.shop import Shop, compute_response
from safro_cli.simulator.world import World
from safro_pipeline.context import StepContext
from safro_pipeline.steps.examples import publish_examples
from safro_pipeline.steps.label import label_logs
from safro_pipeline.steps.runs import create_training_context
from training.context import TrainingContext

DAY_COUNT, EXPLORE, LOG_SEED = 18, 0.2, 1
# A failed search mostly ends in an unrelated query or in abandonment.
SWITCHING = Behaviour(0.1, (0.9, 0.05), (0.0, 0.0))
# A successful search mostly ends the visit.
LEAVING = Behaviour(0.45, (0.5, 0.05), (0.5, -2.0))


class ClickShop(Shop):
    """A shop in which a search succeeds only through a click on a good result."""

    def compute_satisfaction(self, requests, rankings):
        clicks = compute_response(requests, rankings)[0][:, :SHOWN]
        return self._compute_success(requests, rankings, clicks)

    def condition_on_feedback(self, satisfaction, requests, rankings, feedback):
        return self._compute_success(requests, rankings, feedback["click"][:, :SHOWN])

    def _compute_success(self, requests, rankings, clicks):
        utility = gather_shown(requests.utility, rankings)
        is_good = expit(1.5 * utility + requests.satisfaction_bias[:, None] - 0.5)
        return 1 - np.prod(1 - clicks * is_good, axis=1)


class WordsWorld(BaseWorld):
    """One of a query's three words shows its intent; the others come from a tail of 2,900.

    A list satisfies through its first good result, which the reward model's sum cannot express.
    `strength` scales the effect of a candidate's utility on its probability to be good.
    """

    fusion = World.fusion
    behaviour = Behaviour(0.5, (0.0, 0.0), (0.2, 0.2))
    _INTENT_COUNT, _WORDS_PER_INTENT, _CANDIDATE_COUNT = 4, 6, 16
    _PLANS = ("free", "family", "pro")

    def __init__(self, number, strength):
        rng, self._strength = np.random.default_rng([number, 3]), strength
        letters = rng.choice(list("abcdefghiklmnoprstuwy"), (3000, 8))
        self._words = np.array(["".join(word[: rng.integers(4, 9)]) for word in letters])
        by_intent = np.eye(TRAIT_COUNT) - 0.3 * np.roll(np.eye(TRAIT_COUNT), 1, axis=1)
        self._preferences = by_intent[:, None] + rng.normal(0, 0.35, (3, TRAIT_COUNT))

    def sample_needs(self, count, rng):
        """Return [count, 4]: the intent, and three indices of words."""
        intents = rng.choice(self._INTENT_COUNT, count, p=(0.2, 0.3, 0.2, 0.3))
        first_tail_word = self._INTENT_COUNT * self._WORDS_PER_INTENT
        words = first_tail_word + (2900 ** rng.random((count, 3))).astype(int)
        offsets = rng.integers(self._WORDS_PER_INTENT, size=count)
        intent_words = intents * self._WORDS_PER_INTENT + offsets
        words[np.arange(count), rng.integers(3, size=count)] = intent_words
        return np.column_stack([intents, words])

    def sample_next_needs(self, needs, is_quick, rng):
        return self.sample_needs(len(needs), rng)

    def create_requests(self, users, user_indices, needs, attempts, day, rng):
        intents, plans = needs[:, 0], users.device[user_indices]
        traits = rng.beta(2, 3, (len(needs), self._CANDIDATE_COUNT, TRAIT_COUNT))
        texts = zip(self._words[needs[:, 1:]].tolist(), attempts.tolist(), strict=True)
        return Requests(
            queries=[" ".join(words) + "s" * attempt for words, attempt in texts],
            contexts=[{"plan": self._PLANS[plan]} for plan in plans.tolist()],
            scores=np.clip(traits + rng.normal(0, 0.08, traits.shape), 0.001, 1).astype("f4"),
            day=day,
            user=user_indices,
            segment=intents * len(self._PLANS) + plans,
            satisfaction_bias=np.zeros(len(needs)),
            traits=traits,
            utility=np.einsum("rnt,rt->rn", traits - 0.4, self._preferences[intents, plans]),
            ad_position=np.zeros(len(needs), int),
        )

    def compute_satisfaction(self, requests, rankings):
        _, quality = self._compute_response(requests, rankings)
        return 1 - (1 - quality * 0.65 ** np.arange(SHOWN)).prod(axis=1)

    def compute_expected_feedback(self, requests, rankings):
        clicks, quality = self._compute_response(requests, rankings)
        return {"click": clicks.sum(axis=1), "long_play": (clicks * quality).sum(axis=1)}

    def sample_feedback(self, requests, rankings, rng):
        click_probability, quality = self._compute_response(requests, rankings)
        click = rng.random(quality.shape) < click_probability
        amounts = {"click": click, "long_play": click & (rng.random(quality.shape) < quality)}
        return {name: np.pad(values, [(0, 0), (0, 1)]) for name, values in amounts.items()}

    def _compute_response(self, requests, rankings):
        """Return P(click) and P(good), each [requests, SHOWN]."""
        clicks = gather_shown(requests.scores[..., 0], rankings) / requests.positions**0.7
        return clicks, expit(self._strength * gather_shown(requests.utility, rankings) - 1.4)


def _create_shop(shop_type, behaviour, number):
    shop = shop_type(number)
    shop.behaviour = behaviour
    return shop


WORLD_KINDS = {
    "video": World,
    "shop": Shop,
    "words": partial(WordsWorld, strength=2),
    "weak-words": partial(WordsWorld, strength=1),
    "switching-shop": partial(_create_shop, ClickShop, SWITCHING),
    "leaving-shop": partial(_create_shop, Shop, LEAVING),
}
UNTUNED_WORLDS = [f"{kind}-1" for kind in WORLD_KINDS]


def create_world(name: str) -> BaseWorld:
    kind, _, number = name.rpartition("-")
    return WORLD_KINDS[kind](int(number))


def count_users(world: BaseWorld, search_count: int) -> int:
    """Return how many users make about `search_count` labelled searches in DAY_COUNT days."""
    serve, sample_size = create_fixed_policy(fusion=world.fusion), 500
    rounds = simulate_sessions(world, serve, sample_size, DAY_COUNT - 2, LOG_SEED)
    return round(search_count * sample_size / sum(len(round_.shown) for round_ in rounds))


def prepare_context(
    cache_directory: Path, name: str, world: BaseWorld, search_count: int
) -> TrainingContext:
    """Return a context on a lake of `world`, which is simulated and labelled unless cached."""
    directory = cache_directory / f"{name}-{search_count}"
    lake, log_directory = Lake(str(directory / "lake")), str(directory / "log")
    overrides = {"fusion": world.fusion.model_dump(mode="json", exclude_defaults=True)}
    if not lake.find_manifest():
        serve = create_fixed_policy(explore=EXPLORE, fusion=world.fusion)
        user_count = count_users(world, search_count)
        write_log(simulate_sessions(world, serve, user_count, DAY_COUNT, LOG_SEED), log_directory)
        label_logs(StepContext(lake, overrides), [log_directory])
    with (context := StepContext(lake, overrides)).lock_lake():
        publish_examples(context)
    return create_training_context(context, 0)
