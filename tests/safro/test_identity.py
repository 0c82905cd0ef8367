import uuid
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safro.identity import DEFAULT_ANONYMOUS_IDS, normalize_user_id, normalize_user_ids


@pytest.mark.parametrize(
    "value", [101, 101.0, "101", " 101.0", "1.01E2", "1.01e+02", Decimal("101.000000000"), b"101"]
)
def test_integer_ids_are_normalized(value):
    assert normalize_user_id(value) == "101"
    assert normalize_user_ids(pa.array([value])).to_pylist() == ["101"]


@pytest.mark.parametrize("value", ["007", "NA", "12e3", "1.50", "007.0", "auth0|abc", "123.4560"])
def test_other_text_is_unchanged(value):
    assert normalize_user_id(value) == value


@pytest.mark.parametrize("value", [None, "", "\\N", "NULL", "None", 0, -1.0, float("nan"), "-"])
def test_placeholder_id_is_anonymous(value):
    assert normalize_user_id(value) is None


def test_uuid_column_is_converted_to_text():
    value = uuid.UUID(int=2**100)
    assert normalize_user_ids(pa.array([value.bytes], pa.uuid())).to_pylist() == [str(value)]


@given(st.lists(st.none() | st.text("01.eE+- \tN\\") | st.sampled_from(DEFAULT_ANONYMOUS_IDS)))
def test_column_function_equals_value_function(values):
    expected = list(map(normalize_user_id, values))
    assert normalize_user_ids(pa.array(values, pa.string())).to_pylist() == expected
    assert list(map(normalize_user_id, expected)) == expected
