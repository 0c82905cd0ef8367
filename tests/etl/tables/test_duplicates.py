import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from etl.tables.duplicates import mark_duplicates


@given(st.lists(st.tuples(st.integers(-2, 2), st.none() | st.integers(0, 3)), min_size=1))
def test_all_copies_but_the_first_are_duplicates(keys):
    hashes, times = zip(*keys, strict=True)
    rows = pa.table({"row_hash": hashes, "ts": pa.array(times, pa.timestamp("us"))})
    assert mark_duplicates(rows).tolist() == [key in keys[:n] for n, key in enumerate(keys)]
    reversed_priorities = -np.arange(len(keys))
    expected = [key in keys[n + 1 :] for n, key in enumerate(keys)]
    assert mark_duplicates(rows, reversed_priorities).tolist() == expected
