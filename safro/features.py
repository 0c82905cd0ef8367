"""A request as a network reads it: the query's code points and one row of dense features."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

from safro.context import Context, flatten_context, fold_context_name, normalize_context_value
from safro.errors import InvalidRequestError
from safro.history import HISTORY_FEATURES
from safro.text import normalize_query

QUERY_CHARACTERS = 64
_POSTGRES_BOOLEANS: dict[float | str, float | str] = {"t": "true", "f": "false"}

History = Mapping[str, float | None]


class ContextField(BaseModel):
    """A column for the value itself if it is `numeric`, then a 0/1 column for each category."""

    model_config = ConfigDict(frozen=True)
    name: str
    numeric: bool
    categories: tuple[float | str, ...]


class FeatureSpec(BaseModel):
    """What a trained model reads from a request."""

    model_config = ConfigDict(frozen=True)
    query_characters: int = QUERY_CHARACTERS
    history: tuple[str, ...] = HISTORY_FEATURES
    context: tuple[ContextField, ...] = ()
    candidate_summary: bool = True  # False for a log of shown results only
    term_bounds: tuple[tuple[float, float], ...] = ()  # per objective; see estimate_term_bounds


def estimate_term_bounds(terms: np.ndarray) -> tuple[tuple[float, float], ...]:
    """Return each objective's (lower, upper) clipping bound, from training `terms` [rows, m].

    The bounds lie a quarter of the range beyond the 0.1% and 99.9% quantiles of the finite terms,
    so an infinite term or an outlier stays extreme without dominating the standardisation.
    """
    bounds = []
    for column in terms.T:
        finite = column[np.isfinite(column)] if np.isfinite(column).any() else np.zeros(1)
        low, high = np.quantile(finite, [0.001, 0.999])
        if low == high:
            low, high = finite.min(), finite.max()
        margin = (high - low) / 4 or 1.0
        bounds.append((float(low - margin), float(high + margin)))
    return tuple(bounds)


class _FieldColumns(NamedTuple):
    number_index: int | None
    category_indices: dict[float | str, int]


class Features:
    """The encoder of a FeatureSpec.

    `columns` names the dense features: history, context, then a summary of the candidates that
    ignores their order. `optional` holds the column groups that a request may lack, and `blank`
    [columns] their values when it does.
    """

    def __init__(self, spec: FeatureSpec, objectives: Sequence[str]) -> None:
        self.spec = spec
        self.columns = [f"history:{name}" for name in spec.history]
        blank = [math.nan] * len(self.columns)
        self.optional = [slice(0, len(blank))]
        self._fields: dict[str, _FieldColumns] = {}
        for field in spec.context:
            start = len(blank)
            if field.numeric:
                self.columns.append(f"context:{field.name}")
                blank.append(math.nan)
            indices = {value: len(blank) + i for i, value in enumerate(field.categories)}
            self.columns += [f"context:{field.name}={value}" for value in indices]
            blank += [0.0] * len(indices)
            self.optional.append(slice(start, len(blank)))
            # PostgreSQL exports booleans as t and f, and a format 1 category may be "True".
            aliases = {
                _POSTGRES_BOOLEANS[v]: i for v, i in indices.items() if v in _POSTGRES_BOOLEANS
            }
            aliases |= {normalize_context_value(v): i for v, i in indices.items()}
            indices = aliases | indices
            self._fields[field.name] = _FieldColumns(start if field.numeric else None, indices)
        self._fields_by_key = {fold_context_name(n): field for n, field in self._fields.items()}
        self._blank_request = blank
        if spec.candidate_summary:
            self.columns.append("candidates")
            self.columns += [f"{moment}:{o}" for moment in ("mean", "rms") for o in objectives]
        self.blank = np.array(blank + [0.0] * (len(self.columns) - len(blank)))
        bounds = np.array(spec.term_bounds or [(-np.inf, np.inf)])
        self._min_terms, self._max_terms = bounds[:, :1], bounds[:, 1:]

    def clip_terms(self, terms: np.ndarray) -> np.ndarray:
        """Return `terms` [..., m] within `spec.term_bounds`, which makes them finite."""
        return terms.clip(self._min_terms[:, 0], self._max_terms[:, 0])

    def encode_queries(self, queries: Sequence[str]) -> np.ndarray:
        """Return int32 code points [requests, length]: a space, the query, a space, then zeros."""
        limit = self.spec.query_characters
        texts = np.array([f" {normalize_query(query)[:limit]} \0\0" for query in queries])
        return texts.view(np.int32).reshape(len(queries), -1)

    def encode_dense_features(
        self, histories: np.ndarray | None, contexts: Sequence[Context], terms: np.ndarray
    ) -> np.ndarray:
        """Return float32 [requests, columns], the asinh of each feature.

        `histories` is [requests, h] and `terms` is [requests, n, m]. `contexts` may be empty.
        """
        request_count, _, objective_count = terms.shape
        summary_start = len(self._blank_request)
        rows = np.empty((request_count, len(self.columns)))
        rows[:, :summary_start] = [
            self._encode_context(flatten_context(c)) for c in contexts or [{}]
        ]
        if histories is not None:
            rows[:, self.optional[0]] = histories
        if self.spec.candidate_summary:
            count, means, square_sums = self._summarize_terms(terms)
            rows[:, summary_start] = count
            rows[:, summary_start + 1 : -objective_count] = means
            rows[:, -objective_count:] = np.sqrt(square_sums / count)
        return np.arcsinh(rows, out=rows).astype(np.float32)

    def encode_request(
        self, history: list[float], context: Context, terms: np.ndarray
    ) -> np.ndarray:
        """Return `encode_dense_features` of one request, in half the time. `context` is flat."""
        row = self._encode_context(context)
        row[: len(history)] = history
        if self.spec.candidate_summary:
            count, means, square_sums = self._summarize_terms(terms)
            row += [count, *means.tolist(), *[math.sqrt(s / count) for s in square_sums.tolist()]]
        return np.array([list(map(math.asinh, row))], np.float32)

    def encode_histories(self, histories: Sequence[History | None]) -> np.ndarray:
        """Return [requests, h], with NaN for a missing feature or history."""
        return np.array([self.encode_history(history or {}) for history in histories])

    def encode_history(self, history: History) -> list[float]:
        """Return [h], with NaN for a missing feature."""
        try:
            return [
                math.nan if v is None else float(v) for v in map(history.get, self.spec.history)
            ]
        except AttributeError, TypeError, ValueError, OverflowError:
            raise InvalidRequestError(
                f"history must map names such as {self.spec.history[0]} to numbers."
            ) from None

    def _summarize_terms(self, terms: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
        """Return n, and the means and sums of squares [..., m] of clipped `terms` [..., n, m]."""
        if not terms.shape[-2]:
            terms = np.zeros((*terms.shape[:-2], 1, terms.shape[-1]))
        # Clipped as [..., m, n]: NumPy is slow along a short last axis.
        clipped = np.maximum(terms.mT, self._min_terms, order="C")
        np.minimum(clipped, self._max_terms, out=clipped)
        count = terms.shape[-2]
        return count, clipped @ _get_mean_weights(count), np.vecdot(clipped, clipped)

    def _encode_context(self, flat_context: Context) -> list[float]:
        row = self._blank_request.copy()
        for name, raw in flat_context.items() if self._fields else ():
            field = self._fields.get(name) or self._fields_by_key.get(fold_context_name(name))
            if field is None:
                continue
            number_index, indices = field
            value = raw if type(raw) is str and raw in indices else normalize_context_value(raw)
            if value in indices:
                row[indices[value]] = 1.0
            if number_index is not None and isinstance(value, float):
                row[number_index] = value
        return row


@lru_cache(maxsize=1024)
def _get_mean_weights(count: int) -> np.ndarray:
    return np.full(count, 1 / count)
