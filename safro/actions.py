"""The action spaces: the weight vectors that a policy may choose from."""

import itertools
from functools import cache, cached_property

import numpy as np

from safro.errors import SettingsError
from safro.fusion_settings import FusionSettings

MAX_ACTIONS = 2000
_SUM_ROUNDING = 1e-9
# A relative action multiplies each production weight by max_ratio ** (exponent / 4).
_EXPONENTS = (-4, -2, -1, 0, 1, 2, 4)
_VECTORS_PER_STEP_SIZE = 64
_NEIGHBOR_COUNT = 7  # kept between 1/32 and 1/4 of the actions


class Actions:
    """The table of actions.

    `weights` [actions, objectives] equals `levels` [objectives, steps] indexed by `steps`
    [actions, objectives]. `production_index` is the production weights' row, or None.
    """

    def __init__(self, settings: FusionSettings) -> None:
        build_table = {
            "grid": _build_grid_table,
            "relative": _build_relative_table,
            "logged": _build_logged_table,
        }[settings.action_space]
        self._space = settings.action_space
        self.levels, self.steps = build_table(settings)
        self.weights = self.levels[np.arange(len(self.levels)), self.steps]
        self.weights.flags.writeable = False
        self.production_index: int | None = None
        if settings.production_weights:
            index = int(self.find_indices(np.array(settings.production_weights)))
            self.production_index = None if index < 0 else index

    def __len__(self) -> int:
        return len(self.steps)

    def find_nearest(self, weights: np.ndarray) -> np.ndarray:
        """Return the index [...] of the action nearest to each vector of `weights` [..., m]."""
        differences = weights[..., None, :] - self.weights
        return np.einsum("...am,...am->...a", differences, differences).argmin(axis=-1)

    def find_indices(self, weights: np.ndarray) -> np.ndarray:
        """Return the index [...] of the action equal to each of `weights` [..., m], or -1."""
        nearest = self.find_nearest(weights)
        return np.where(match_weights(weights, self.weights[nearest, None])[..., 0], nearest, -1)

    @cached_property
    def neighbors(self) -> np.ndarray:
        """Whether action j is one of the few nearest in angle to action i: bool [i, j].

        Ties are included. In the `logged` space every other action is a neighbor.
        """
        points = self.weights
        if self._space == "relative":
            production = self.weights[self.production_index]
            # A weight that starts from 0 counts as a factor from 1/2 to 2.
            added = points[:, (production == 0) & points.any(axis=0)]
            factors = points[:, production != 0] / production[production != 0]
            points = np.hstack([factors, np.exp2(added / np.abs(added).max(axis=0))])
        directions = points / np.linalg.norm(points, axis=1, keepdims=True).clip(min=1e-300)
        distances = (1 - directions @ directions.T).round(9)  # a common factor changes no order
        np.fill_diagonal(distances, np.inf)
        count = max(min(_NEIGHBOR_COUNT, len(self) // 4), len(self) // 32, 1)
        is_neighbor = distances <= np.sort(distances, axis=1)[:, count - 1, None]
        if self._space == "logged":
            is_neighbor[:] = True
        np.fill_diagonal(is_neighbor, len(self) == 1)
        return is_neighbor


def match_weights(weights: np.ndarray, options: np.ndarray) -> np.ndarray:
    """Return whether `weights` [..., m] equal each of `options` [..., a, m]: bool [..., a].

    The tolerance covers logs that round to four decimals or to float32.
    """
    magnitudes = np.abs(options)
    tolerances = np.minimum(1e-4, magnitudes / 20) + 1e-6 * magnitudes + 1e-12
    return (np.abs(weights[..., None, :] - options) < tolerances).all(axis=-1)


def _build_grid_table(settings: FusionSettings) -> tuple[np.ndarray, np.ndarray]:
    """Add one objective at a time, and prune the prefixes whose sum can no longer reach 1."""
    ranges = [settings.ranges.get(name, settings.default_range) for name in settings.objectives]
    levels = np.array([np.linspace(*ends, settings.steps) for ends in ranges]).round(10)
    tolerance = settings.sum_tolerance + _SUM_ROUNDING
    steps, totals = np.zeros((1, 0), dtype=np.int64), np.zeros(1)
    for length, values in enumerate(levels, start=1):
        sums = totals[:, None] + values
        min_rest, max_rest = levels[length:, 0].sum(), levels[length:, -1].sum()
        is_feasible = (sums + min_rest <= 1 + tolerance) & (sums + max_rest >= 1 - tolerance)
        rows, added = np.nonzero(is_feasible)
        steps, totals = np.column_stack([steps[rows], added]), sums[rows, added]
        if len(steps) > (MAX_ACTIONS if length == len(levels) else 50 * MAX_ACTIONS):
            raise SettingsError(
                f"The grid has more than {MAX_ACTIONS} actions. Lower fusion.steps, narrow "
                'fusion.ranges, or set fusion.action_space="relative".'
            )
    if not len(steps):
        raise SettingsError(
            "No combination of weights sums to 1. Change fusion.ranges or fusion.steps, "
            "or raise fusion.sum_tolerance."
        )
    return levels, steps


def _build_relative_table(settings: FusionSettings) -> tuple[np.ndarray, np.ndarray]:
    production = np.array(settings.production_weights)
    weights = zip(settings.objectives, production, strict=False)
    is_variable = np.array([weight != 0 or name in settings.ranges for name, weight in weights])
    if is_variable.sum() < 2:
        raise SettingsError(
            'fusion.action_space="relative" needs fusion.production_weights with at least two '
            f"weights that are not 0, but they are {list(settings.production_weights)}. Set them, "
            'or set fusion.action_space="grid".'
        )
    levels = production[:, None] * settings.max_ratio ** (np.array(_EXPONENTS) / 4)
    for row in np.flatnonzero(is_variable & (production == 0)):  # no factor moves a weight of 0
        values = np.linspace(*settings.ranges[settings.objectives[row]], len(_EXPONENTS) - 1)
        levels[row] = np.insert(values.round(10), _EXPONENTS.index(0), 0)
    variable_exponents = _select_exponents(int(is_variable.sum()))
    exponents = np.zeros((len(variable_exponents), len(production)), np.int64)
    exponents[:, is_variable] = variable_exponents
    steps = np.searchsorted(_EXPONENTS, exponents)
    # A range may include 0, which is a level already.
    first_rows = np.unique(levels[np.arange(len(levels)), steps], axis=0, return_index=True)[1]
    return levels, steps[np.sort(first_rows)]


@cache
def _select_exponents(count: int) -> np.ndarray:
    """Return exponent vectors [actions, count], zeros first, no two differing by a constant.

    For each step size these are the changes of one weight, then a space-filling sample of the
    changes of several. Integer arithmetic makes the selection equal on every platform.
    """
    selected = {(0,) * count: (0,) * count}  # keyed by the vector minus its minimum

    def filter_new(vectors: np.ndarray) -> dict[tuple[int, ...], tuple[int, ...]]:
        vectors = vectors[np.argsort(np.abs(vectors).sum(axis=1), kind="stable")]
        keys = map(tuple, (vectors - vectors.min(axis=1, keepdims=True)).tolist())
        new: dict[tuple[int, ...], tuple[int, ...]] = {}
        for key, vector in zip(keys, vectors.tolist(), strict=True):
            if key not in selected:
                new.setdefault(key, tuple(vector))
        return new

    axes = np.eye(count, dtype=np.int64)
    selected |= filter_new(np.concatenate([exponent * axes for exponent in _EXPONENTS]))
    value_sets: list[tuple[int, ...]] = [(-1, 0, 1), (-2, 0, 2), (-4, 0, 4)]
    if count <= 3:
        value_sets.append((-4, -2, 0, 2, 4))
    for values in value_sets:
        candidates = list(filter_new(np.array([*itertools.product(values, repeat=count)])).items())
        if candidates:
            points = np.array([vector for _, vector in candidates])
            selected |= (candidates[row] for row in _sample_farthest_points(points))
    return np.array(list(selected.values()))


def _sample_farthest_points(exponents: np.ndarray) -> list[int]:
    """Return row indices of `exponents`, each the farthest from the rows before it."""
    points = exponents * exponents.shape[1] - exponents.sum(axis=1, keepdims=True)
    distances, rows = (points**2).sum(axis=1), []
    for _ in range(min(_VECTORS_PER_STEP_SIZE, len(points))):
        rows.append(int(distances.argmax()))
        distances = np.minimum(distances, ((points - points[rows[-1]]) ** 2).sum(axis=1))
    return rows


def _build_logged_table(settings: FusionSettings) -> tuple[np.ndarray, np.ndarray]:
    if not 0 < len(settings.logged_weights) <= MAX_ACTIONS:
        raise SettingsError(
            f'fusion.action_space="logged" needs 1 to {MAX_ACTIONS} weight vectors, but has '
            f"{len(settings.logged_weights)}. Log `weights`, or set fusion.logged_weights."
        )
    weights = np.empty((0, len(settings.objectives)))
    for vector in filter(None, (settings.production_weights, *settings.logged_weights)):
        if not match_weights(np.array(vector), weights).any():
            weights = np.vstack([weights, vector])
    columns = [np.unique(column, return_inverse=True) for column in weights.T]
    width = max(len(values) for values, _ in columns)
    levels = np.array([np.pad(values, (0, width - len(values)), "edge") for values, _ in columns])
    return levels, np.column_stack([steps for _, steps in columns])
