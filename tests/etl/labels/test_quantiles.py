import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.labels.quantiles import compute_slice_quantiles


@given(st.lists(st.integers(0, 50), min_size=1), st.floats(0, 1), st.data())
def test_slice_quantiles_equal_numpy(values, quantile, data):
    start = data.draw(st.integers(0, len(values) - 1))
    stop = data.draw(st.integers(start + 1, len(values)))
    actual = compute_slice_quantiles(
        np.array(values), np.array([start]), np.array([stop]), quantile
    )
    assert actual[0] == pytest.approx(np.quantile(values[start:stop], quantile))
