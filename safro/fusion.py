"""From scores and weights to an order: the one definition for training, evaluation and serving."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from safro.actions import Actions
from safro.errors import InsufficientDataError, InvalidRequestError
from safro.fusion_settings import FusionSettings, Transform

# A ufunc takes an array faster than a Python integer.
_SIGN_SHIFT, _ALL_BUT_SIGN = np.array(63), np.array(2**63 - 1)
_MAX_SCORE = 1e300


class _TransformSpec(NamedTuple):
    function: Callable[[np.ndarray], np.ndarray]
    min_score: float
    max_score: float
    neutral_score: float  # its term is 0
    domain: str


_TRANSFORMS: dict[Transform, _TransformSpec] = {
    "log1p": _TransformSpec(np.log1p, float(np.nextafter(-1, 0)), _MAX_SCORE, 0, "above -1"),
    "log": _TransformSpec(np.log, 0, _MAX_SCORE, 1, "0 or more"),
    "linear": _TransformSpec(np.positive, -_MAX_SCORE, _MAX_SCORE, 0, "between -1e300 and 1e300"),
    "logit": _TransformSpec(lambda x: np.log(x) - np.log1p(-x), 0, 1, 0.5, "from 0 to 1"),
}


class Fusion:
    """A formula, `sum_j weight_j * transform_j(scale_j * score_j)`, and its table of actions."""

    def __init__(self, settings: FusionSettings) -> None:
        if not settings.objectives:
            raise InsufficientDataError(
                "Fusion needs at least two objectives, and the log has fewer score_<objective> "
                "columns. Log each candidate's scores; a query log alone gives only labels."
            )
        self.settings = settings
        self.objectives = settings.objectives
        self._scales = np.array([settings.scales.get(name, 1.0) for name in self.objectives])
        self._transforms = [_TRANSFORMS[settings.get_transform(name)] for name in self.objectives]
        self._min_scores = np.array([transform.min_score for transform in self._transforms])
        self._max_scores = np.array([transform.max_score for transform in self._transforms])
        self.neutral_scores = [t.neutral_score for t in self._transforms] / self._scales
        self._is_all_log1p = set(self._transforms) == {_TRANSFORMS["log1p"]}

    @cached_property
    def actions(self) -> Actions:
        """The table of actions. Raises SettingsError if the settings define none."""
        return Actions(self.settings)

    def find_valid_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return whether each of `scores` [..., n, m] is in its transform's domain, same shape."""
        scaled = self._scale_scores(scores)
        return (scaled >= self._min_scores) & (scaled <= self._max_scores)

    def compute_terms(self, scores: np.ndarray) -> np.ndarray:
        """Return `transform(scale * score)` in float64, for `scores` [..., n, m], same shape.

        A term is infinite for a score of 0 under `log`, or 0 or 1 under `logit`. `rank_candidates`
        accepts that; a model must read `Features.clip_terms(terms)`. A score outside its
        transform's domain raises InvalidRequestError.
        """
        scaled = self._scale_scores(scores)
        if self._is_all_log1p:
            # These find a NaN as `min` and `max` do, at a third of the overhead.
            if scaled.size and not (
                scaled.item(scaled.argmin()) > -1 and scaled.item(scaled.argmax()) <= _MAX_SCORE
            ):
                self._check_scores(scores)
            return np.log1p(scaled)
        self._check_scores(scores)
        terms = np.empty(scaled.shape)
        with np.errstate(divide="ignore"):
            for column, transform in enumerate(self._transforms):
                terms[..., column] = transform.function(scaled[..., column])
        return terms

    def rank_terms(self, terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return `rank_candidates`, with no search for infinite terms if there can be none."""
        if self._is_all_log1p:
            return argsort_keys(_sum_products(terms, -weights))
        return rank_candidates(terms, weights)

    def _scale_scores(self, scores: np.ndarray) -> np.ndarray:
        return scores * self._scales if self.settings.scales else np.asarray(scores, np.float64)

    def _check_scores(self, scores: np.ndarray) -> None:
        is_valid = self.find_valid_scores(scores)
        if not is_valid.all():
            index = tuple(np.argwhere(~is_valid)[0])
            objective = self.objectives[index[-1]]
            raise InvalidRequestError(
                f"Candidate {index[-2]} has the {objective} score {scores[index]}. Under the "
                f"{self.settings.get_transform(objective)} transform (see fusion.transforms), a "
                f"scaled score must be finite and {self._transforms[index[-1]].domain}."
            )


def rank_candidates(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return candidate indices [..., n], best first, for `terms` [..., n, m], `weights` [..., m].

    Ties keep input order. Infinite terms rank as in a product of powers: 0 to a positive power
    ranks last, otherwise 0 to a negative power ranks first, and 0 to the power 0 has no effect.
    """
    return argsort_keys(_compute_sort_keys(terms, weights))


def argsort_keys(keys: np.ndarray, depth: int | None = None) -> np.ndarray:
    """Return the indices [..., depth] of the smallest `keys` [..., n], which are overwritten."""
    # Map each float to an integer of the same order and put the index in its low bits, because
    # a vectorized integer sort is several times as fast as a stable argsort. Fused scores that
    # agree to about 13 digits then count as tied.
    keys = keys.view(np.int64)
    indices, index_mask, key_mask = _get_index_bits(keys.shape[-1])
    keys ^= (keys >> _SIGN_SHIFT) & _ALL_BUT_SIGN
    keys &= key_mask
    keys |= indices
    keys.sort()
    return keys[..., :depth] & index_mask


@lru_cache(maxsize=256)
def _get_index_bits(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices [count], the mask of the low bits that hold one, and its complement."""
    index_mask = (1 << count.bit_length()) - 1
    return np.arange(count), np.array(index_mask), np.array(~index_mask)


def compute_fused_scores(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the fused scores [..., n] by which `rank_candidates` sorts. Some may be infinite."""
    return -_compute_sort_keys(terms, weights)


def compute_sort_key_table(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the negated fused scores [..., a, n] of `terms` [..., n, m] and `weights` [a, m].

    It is ten times as fast as the keys of `rank_candidates`, but rounding may break a tie.
    """
    is_infinite = np.isinf(terms)
    if not np.count_nonzero(is_infinite):
        return -weights @ terms.mT
    keys = -weights @ np.where(is_infinite, 0, terms).mT
    has_infinite = is_infinite.any(axis=-1)
    keys.mT[has_infinite] = _compute_sort_keys(terms[has_infinite], weights).T
    return keys


def _sum_products(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # Not a matrix product: BLAS may round two equal rows differently, and so break a tie.
    return np.einsum("...nm,...m->...n", terms, weights, dtype=np.float64)


def _compute_sort_keys(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the negated fused scores [..., n]."""
    is_infinite = np.isinf(terms)
    if not np.count_nonzero(is_infinite):
        return _sum_products(terms, -weights)
    keys = _sum_products(np.where(is_infinite, 0, terms), -weights)
    low, high = _pack_flags(terms == -np.inf), _pack_flags(terms == np.inf)
    positive, negative = _pack_flags(weights > 0)[..., None], _pack_flags(weights < 0)[..., None]
    keys[(low & negative | high & positive) > 0] = -np.inf
    keys[(low & positive | high & negative) > 0] = np.inf
    return keys


def _pack_flags(flags: np.ndarray) -> np.ndarray:
    """Return one bit mask [...] for each row of `flags` [..., m], where m is at most 8."""
    return np.packbits(flags, axis=-1)[..., 0]
