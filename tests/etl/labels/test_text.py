import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from etl.labels.text import normalize_queries
from tests.support.reference import normalize_text


@given(st.lists(st.text() | st.text("aA \n\t\u00a0\u3000\u0301ΣİＡ"), min_size=1))
def test_normalize_queries_equals_normalize_query(queries):
    assert normalize_queries(pa.array(queries)).to_pylist() == list(map(normalize_text, queries))
