"""A request's scores, passed by name or as an array, arranged for the policy that serves it."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from safro.errors import InvalidRequestError
from safro.fusion import Fusion

logger = logging.getLogger(__name__)

MAX_SCORE_NAMES = 32

Scores = ArrayLike | Mapping[str, ArrayLike | Sequence[float | None]]
Layout = tuple[str, ...]


class ScoreTable(NamedTuple):
    """The scores of one request."""

    names: Layout  # all that were passed, the policy's objectives first
    passed: np.ndarray  # [candidates, names]
    ranked: np.ndarray  # [candidates, objectives]; a score that was not passed is constant


class ScoreReader:
    """Reads requests against `layouts`: each list of objectives that was served, oldest first.

    An array's columns are the oldest layout of its width, so no deployment changes their meaning.
    Named scores must include one whole layout, which tells an outdated caller from a misspelling.
    """

    def __init__(self, layouts: Iterable[Layout]) -> None:
        self.layouts = tuple(dict.fromkeys(layouts))
        self.array_columns = {len(layout): layout for layout in reversed(self.layouts)}
        self._check_names = lru_cache(256)(self._check_new_names)

    def read_scores(self, scores: Scores, fusion: Fusion) -> ScoreTable:
        """Return a copy of `scores` for `fusion`, or raise InvalidRequestError."""
        objectives = fusion.objectives
        if isinstance(scores, Mapping):
            names, table = tuple(scores), _stack_columns(scores)
        else:
            names, table = self._read_array(scores, objectives)
        if names == objectives:
            return ScoreTable(names, table, table)
        self._check_names(names, objectives, isinstance(scores, Mapping))
        present = [name for name in objectives if name in names]
        ordered_names = tuple(dict.fromkeys((*present, *names)))
        passed = table[:, list(map(names.index, ordered_names))]
        ranked = np.tile(fusion.neutral_scores, (len(table), 1))
        ranked[:, list(map(objectives.index, present))] = passed[:, : len(present)]
        return ScoreTable(ordered_names, passed, ranked)

    def _read_array(self, scores: Scores, objectives: Layout) -> tuple[Layout, np.ndarray]:
        try:
            table = np.array(scores, np.float64)
        except TypeError, ValueError, OverflowError:
            raise InvalidRequestError(
                "scores must be a table of numbers, one row per candidate."
            ) from None
        if table.shape == (0,):
            return objectives, table.reshape(0, len(objectives))
        if table.ndim != 2 or table.shape[1] not in self.array_columns:
            raise InvalidRequestError(
                "scores needs a row per candidate and a column for each of "
                f"{list(self.array_columns[len(objectives)])}, but its shape is {table.shape}. "
                "To add a score, pass a mapping from name to values."
            )
        return self.array_columns[table.shape[1]], table

    def _check_new_names(self, names: Layout, objectives: Layout, is_named: bool) -> None:
        """Raise if `names` cannot be ranked. Otherwise warn of a mismatch, once."""
        if len(names) > MAX_SCORE_NAMES or not all(isinstance(n, str) and n for n in names):
            raise InvalidRequestError(
                f"scores can have at most {MAX_SCORE_NAMES} names, and each must be text."
            )
        missing = [name for name in objectives if name not in names]
        if len(missing) == len(objectives) or not any(map(set(names).issuperset, self.layouts)):
            raise InvalidRequestError(f"scores lacks {missing}; it has {list(names)}.")
        if missing:
            logger.warning(f"Ranking without the scores {missing}, which a request lacks.")
        if not is_named and len(names) == len(objectives):
            logger.warning(
                f"An array's columns are still read as {list(names)}, although a served policy "
                f"has the objectives {list(objectives)}. Pass scores by name."
            )


def _stack_columns(columns: Mapping[str, object]) -> np.ndarray:
    """Return [candidates, names], in which None is NaN."""
    try:
        table = np.array(list(columns.values()), np.float64)
        if table.ndim == 2:
            return np.ascontiguousarray(table.T)
    except TypeError, ValueError, OverflowError:
        pass
    raise InvalidRequestError(
        "scores must map each name to a list of numbers, one per candidate, all of one length."
    )
