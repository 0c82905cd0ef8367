from math import inf, nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from safro.fusion import rank_candidates
from safro.replay import replay_orders


@given(
    arrays(float, (3, 6, 2), elements=st.sampled_from([-inf, -2, 0, 0.5, 3, inf])),
    arrays(float, (3, 2), elements=st.sampled_from([-1, 0, 0.3, 2])),
    st.integers(1, 6),
)
def test_replay_matches_order_from_rank_candidates(terms, weights, shown_count):
    ranks = rank_candidates(terms, weights).argsort(axis=1) + 1
    result = replay_orders(terms, weights, np.where(ranks <= shown_count, ranks, 0))
    assert result.is_replayed.all()


@pytest.mark.parametrize(
    ("fused", "positions", "is_replayed", "agreement"),
    [
        ([3, 2, 1], [1, 3, 0], True, 1),  # a pinned slot at position 2
        ([3, 3.001, 1], [1, 2, 0], True, 1),  # rounding
        ([3, 2, 1], [2, 1, 0], False, 0.5),
        ([3, 2, 4], [1, 2, 0], False, 0),
        ([-inf, 2, 1], [1, 2, 3], False, 0.5),
    ],
)
def test_replay_orders_counts_results_in_order(fused, positions, is_replayed, agreement):
    result = replay_orders(np.reshape(fused, (1, 3, 1)), np.ones((1, 1)), np.array([positions]))
    assert (result.is_replayed[0], result.agreement[0]) == (is_replayed, agreement)


@pytest.mark.parametrize(("weight", "positions"), [(nan, [1, 2]), (1, [0, 0]), (1, [1])])
def test_replay_skips_request_without_weights_or_order(weight, positions):
    terms = np.ones((1, len(positions), 1))
    result = replay_orders(terms, np.array([[weight]]), np.array([positions]))
    assert (result.is_testable[0], result.is_replayed[0]) == (False, False)
