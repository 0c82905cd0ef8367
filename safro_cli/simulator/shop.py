"""A simulated shop: a product of powers, heavy-tailed revenue, pinned ads, users who give up."""

import numpy as np
from scipy.special import expit, zeta

from safro.fusion_settings import FusionSettings
from safro_cli.simulator.base import (
    SHOWN,
    TRAIT_COUNT,
    BaseWorld,
    Behaviour,
    Requests,
    Users,
    gather_shown,
)
from safro_cli.simulator.catalog import POOL_SIZE, generate_catalog, read_wands_catalog

SHOP_OBJECTIVES = ("bm25", "rating", "click", "order", "revenue")
SHOP_WEIGHTS = (0.5, 1.0, 1.0, 0.5, 0.4)

RELEVANCE, QUALITY, APPEAL, PRICE = range(TRAIT_COUNT)
_INTENTS = {  # the utility of each trait
    "exact product": (1.4, 0.2, 0.0, 0.0),
    "bargain": (0.7, 0.1, 0.0, -0.9),
    "durable": (0.7, 0.9, -0.2, 0.3),
    "inspiration": (0.4, 0.1, 0.8, 0.2),
}
_DEVICES = {  # what the device adds to it
    "phone": (0.0, -0.1, 0.15, -0.1),
    "desktop": (0.1, 0.15, -0.1, 0.0),
    "tablet": (0.0, 0.0, 0.0, 0.2),
}
_REFINEMENTS = ("", " sale", " large", " modern", " best", " set", " small")

_CANDIDATE_COUNT = 24
_MEDIAN_PRICE, _PRICE_SIGMA = 60.0, 0.7
_QUANTITY_EXPONENT = 3.5  # the units in an order follow a Zipf law
_MEAN_QUANTITY = zeta(_QUANTITY_EXPONENT - 1) / zeta(_QUANTITY_EXPONENT)
_AD_POSITIONS, _AD_SHARES = (0, 1, 4), (0.6, 0.25, 0.15)
_AD_CLICK_RATE = 0.08  # once examined


class Shop(BaseWorld):
    """`number` draws the products, each query class's intent, and the intents' preferences.

    `wands` is a Parquet file of WANDS judgements, which supplies the queries, BM25 scores, ratings
    and relevance. From `shift_day` on, every query class has another intent.
    """

    fusion = FusionSettings(
        objectives=SHOP_OBJECTIVES,
        production_weights=SHOP_WEIGHTS,
        transforms=dict.fromkeys(SHOP_OBJECTIVES, "log"),
    )
    behaviour = Behaviour(0.45, (0.5, 0.05), (-0.6, 0.0))

    def __init__(
        self, number: int = 0, wands: str | None = None, shift_day: int | None = None
    ) -> None:
        rng = np.random.default_rng([number, 2])
        catalog = read_wands_catalog(wands, rng) if wands else generate_catalog(rng)
        self._catalog, self._shift_day = catalog, shift_day
        class_count, shape = catalog.query_classes.max() + 1, catalog.relevance.shape
        self._intents = rng.integers(len(_INTENTS), size=class_count)[catalog.query_classes]
        by_intent = rng.normal(list(_INTENTS.values()), 0.2 if number else 0.0)
        self._preferences = by_intent[:, None] + np.array(list(_DEVICES.values()))
        popularity = 1 / (10 + rng.permutation(len(catalog.queries)))
        self._query_shares = popularity / popularity.sum()

        relevance = (catalog.relevance - 1) / 0.65
        quality = 0.8 * np.clip((catalog.rating - 4.4) / 0.6, -3, 1) + rng.normal(0, 0.6, shape)
        price = 0.3 * quality + rng.normal(0, 0.95, shape)
        self._traits = np.stack([relevance, quality, rng.standard_normal(shape), price], axis=-1)

    def sample_needs(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return [count, 1]: an index into the catalog's queries."""
        return rng.choice(len(self._query_shares), (count, 1), p=self._query_shares)

    def sample_next_needs(
        self, needs: np.ndarray, is_quick: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        result = self.sample_needs(len(needs), rng)
        while (is_equal := result[:, 0] == needs[:, 0]).any():
            result[is_equal] = self.sample_needs(is_equal.sum(), rng)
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
        count, query, device = len(needs), needs[:, 0], users.device[user_indices]
        retrieved = needs, rng.random((count, POOL_SIZE)).argsort(axis=1)[:, :_CANDIDATE_COUNT]
        traits, device_names = self._traits[retrieved], list(_DEVICES)
        is_shifted = self._shift_day is not None and day >= self._shift_day
        intent = (self._intents[query] + is_shifted) % len(_INTENTS)
        preferences = self._preferences[intent, device] + users.preference_noise[user_indices]

        # The shop's own models see the traits with noise, and know nothing of the intent.
        estimates = traits + rng.normal(0, 0.5, traits.shape)
        mean_utility = estimates @ self._preferences.mean(axis=(0, 1))
        scores = [
            self._catalog.bm25[retrieved],
            self._catalog.rating[retrieved],
            _compute_click_rate(estimates),
            _compute_order_rate(mean_utility, traits),
            _compute_price(traits),
        ]
        return Requests(
            queries=[
                self._catalog.queries[index] + _REFINEMENTS[attempt % len(_REFINEMENTS)]
                for index, attempt in zip(query.tolist(), attempts.tolist(), strict=True)
            ],
            contexts=[{"device": device_names[index]} for index in device.tolist()],
            scores=np.stack(scores, axis=-1).astype(np.float32),
            day=day,
            user=user_indices,
            segment=intent * len(_DEVICES) + device,
            satisfaction_bias=users.satisfaction_bias[user_indices],
            traits=traits,
            utility=np.einsum("rnt,rt->rn", traits, preferences),
            ad_position=rng.choice(_AD_POSITIONS, count, p=_AD_SHARES),
        )

    def compute_satisfaction(self, requests: Requests, rankings: np.ndarray) -> np.ndarray:
        """A page satisfies if any examined result does."""
        utility = gather_shown(requests.utility, rankings)
        is_good = expit(1.5 * utility + requests.satisfaction_bias[:, None] - 3)
        return 1 - np.prod(1 - _compute_examination(requests.positions) * is_good, axis=1)

    def compute_expected_feedback(
        self, requests: Requests, rankings: np.ndarray
    ) -> dict[str, np.ndarray]:
        click, order, price = compute_response(requests, rankings)
        revenue = click * order * price * _MEAN_QUANTITY
        amounts = {"click": click, "order": click * order, "revenue": revenue}
        return {name: values.sum(axis=1) for name, values in amounts.items()}

    def sample_feedback(
        self, requests: Requests, rankings: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        click_probability, order_probability, price = compute_response(requests, rankings)
        click = rng.random(price.shape) < click_probability
        order = click & (rng.random(price.shape) < order_probability)
        revenue = order * price * rng.zipf(_QUANTITY_EXPONENT, price.shape)
        return {"click": click, "order": order, "revenue": revenue.round(2)}


def compute_response(
    requests: Requests, rankings: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return P(click), P(order | click) and the price, each [requests, SHOWN + 1], the ad last."""
    traits = gather_shown(requests.traits, rankings)
    click = _compute_examination(requests.positions) * _compute_click_rate(traits)
    order = _compute_order_rate(gather_shown(requests.utility, rankings), traits)
    ad_examination = _compute_examination(requests.ad_position.clip(1, SHOWN))
    ad_click = (requests.ad_position > 0) * _AD_CLICK_RATE * ad_examination
    no_ad_sale = np.zeros(len(click))
    return (
        np.column_stack([click, ad_click]),
        np.column_stack([order, no_ad_sale]),
        np.column_stack([_compute_price(traits), no_ad_sale]),
    )


def _compute_examination(positions: np.ndarray) -> np.ndarray:
    return positions**-0.7


def _compute_click_rate(traits: np.ndarray) -> np.ndarray:
    return expit(0.9 * traits[..., APPEAL] + 0.5 * traits[..., RELEVANCE] - 1.4)


def _compute_order_rate(utility: np.ndarray, traits: np.ndarray) -> np.ndarray:
    return expit(0.7 * utility - 0.3 * traits[..., PRICE] - 2.4)


def _compute_price(traits: np.ndarray) -> np.ndarray:
    return _MEDIAN_PRICE * np.exp(_PRICE_SIGMA * traits[..., PRICE])
