import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safro import FusionSettings
from safro.actions import Actions
from safro.errors import SettingsError


def create_actions(objective_count, **settings):
    return Actions(FusionSettings(objectives=tuple("abcdefgh"[:objective_count]), **settings))


@pytest.mark.parametrize(("objective_count", "expected"), [(2, 5), (3, 33), (4, 84), (8, 36)])
def test_default_grid_size(objective_count, expected):
    assert len(create_actions(objective_count)) == expected


@given(st.integers(2, 4), st.integers(2, 7), st.floats(0.5, 1), st.floats(0.05, 0.2))
def test_grid_holds_combinations_that_sum_to_one(count, steps, high, tolerance):
    levels = [np.linspace(-0.2, high, steps)] + [np.linspace(0.1, 0.7, steps)] * (count - 1)
    expected = [w for w in itertools.product(*levels) if abs(sum(w) - 1) <= tolerance + 1e-9]
    settings = {"steps": steps, "ranges": {"a": (-0.2, high)}, "sum_tolerance": tolerance}
    if expected:
        actual = create_actions(count, **settings).weights
        assert actual == pytest.approx(np.array(expected), abs=1e-9)
    else:
        with pytest.raises(SettingsError):
            create_actions(count, **settings)


@pytest.mark.parametrize("count", range(2, 9))
def test_relative_actions_surround_production(count):
    production = np.array([0.8, -0.2, 30, 0.001, 1, 1, 2, 5][:count])
    actions = create_actions(count, production_weights=tuple(production))
    ratios = actions.weights / production
    assert len(actions) <= 250
    assert (actions.weights[actions.production_index] == production).all()
    assert (ratios.min(), ratios.max()) == pytest.approx((1 / 3, 3))
    assert np.abs(np.log(ratios[ratios != 1])).min() == pytest.approx(np.log(3) / 4)
    assert len(np.unique((ratios / ratios[:, :1]).round(6), axis=0)) == len(actions)
    assert (np.count_nonzero(ratios != 1, axis=1) >= count - 1).any()


def test_relative_actions_keep_zero_weight():
    actions = create_actions(3, production_weights=(1, 0, -1), max_ratio=2)
    assert len(actions) == len(create_actions(2, production_weights=(1, -1)))
    assert np.abs(actions.weights).max(axis=0).tolist() == [2, 0, 2]


@pytest.mark.parametrize("ends", [(-0.5, 0.5), (0, 2), (0.1, 0.3)])
def test_relative_actions_move_a_zero_weight_within_its_range(ends):
    actions = create_actions(3, production_weights=(1, 0, -1), ranges={"b": ends})
    assert actions.weights[actions.production_index].tolist() == [1, 0, -1]
    assert set(actions.weights[:, 1]) == {0, *np.linspace(*ends, 6).round(10)}
    assert actions.find_indices(actions.weights).tolist() == list(range(len(actions)))
    assert actions.weights[actions.neighbors[actions.production_index], 1].any()


def test_logged_actions_are_production_and_distinct_logged_vectors():
    logged = [(1, 2), (0.5, 0.5), (1.00001, 2), (-1, 2)]
    actions = create_actions(
        2, action_space="logged", production_weights=(0.5, 0.5), logged_weights=logged
    )
    assert actions.weights.tolist() == [[0.5, 0.5], [1, 2], [-1, 2]]


@pytest.mark.parametrize(
    ("production", "convert"),
    [
        ((0.8, -0.2, 1), lambda weights: weights.round(4)),
        ((50_000, -0.00002, 1), lambda weights: weights.astype(np.float32)),
    ],
)
def test_find_indices_recovers_rounded_actions(production, convert):
    actions = create_actions(3, production_weights=production)
    assert actions.find_indices(convert(actions.weights)).tolist() == list(range(len(actions)))
    assert (actions.find_indices(actions.weights * [1, 1.12, 1]) == -1).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 101},
        {"action_space": "relative"},
        {"action_space": "relative", "production_weights": (1, 0, 0, 0, 0, 0, 0, 0)},
        {"action_space": "logged"},
    ],
)
def test_unusable_action_space_is_refused(settings):
    with pytest.raises(SettingsError):
        create_actions(8, **settings)
