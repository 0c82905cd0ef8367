import csv
import io
import json

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from safro_pipeline.steps.export import _format_csv_lines, _format_json_lines

SCHEMA = pa.schema({"text": pa.string(), "number": pa.float64(), "list": pa.list_(pa.string())})
ROW = st.fixed_dictionaries(
    {
        "text": st.none() | st.text(),
        "number": st.none() | st.floats() | st.integers(-(10**17), 10**17).map(float),
        "list": st.none() | st.lists(st.text(), max_size=2),
    }
)


@given(st.lists(ROW, min_size=1, max_size=5))
def test_json_lines_round_trip_any_text_and_number(rows):
    lines = _format_json_lines(pa.RecordBatch.from_pylist(rows, SCHEMA)).to_pylist()
    # Compared as text, in which 1.0 differs from 1 and NaN equals itself.
    parsed = [json.loads(line) for line in lines]
    assert json.dumps(parsed, sort_keys=True) == json.dumps(rows, sort_keys=True)


@given(st.text(st.sampled_from('=+-@ \t\r\n",;a红'), min_size=1))
def test_csv_lines_round_trip_text_and_never_start_a_formula(text):
    (line,) = _format_csv_lines(pa.record_batch({"text": [text], "number": [-1]})).to_pylist()
    ((cell, number),) = csv.reader(io.StringIO(line, newline=""))
    assert (cell.removeprefix("'"), number) == (text, "-1")
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))
