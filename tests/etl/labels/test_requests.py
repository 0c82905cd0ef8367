import pytest

from etl.labels.requests import fill_search_ids, find_requests
from tests.support.kernel import build_events
from tests.support.logs import get_time


@pytest.mark.parametrize(
    ("second_row", "expected_count"),
    [
        (("u", 0, "tea", "id"), 1),
        (("u", 3600, "tea", "id"), 1),
        (("u", 3601, "tea", "id"), 2),
        (("other", 0, "tea", "id"), 2),
        (("u", 0, "rice", "id"), 2),
        (("u", 0, "tea", "other"), 2),
        (("u", 5, "tea", None), 2),
    ],
)
def test_search_id_groups_rows_of_one_user_and_query_within_the_max_gap(second_row, expected_count):
    rows = [(u, get_time(0, s), q, i) for u, s, q, i in [second_row, ("u", 0, "tea", "id")]]
    assert len(find_requests(build_events(rows)).first_rows) == expected_count


@pytest.mark.parametrize(("ids", "expected"), [("121", [0, 1, 0]), ("111", [0, 1, 2])])
def test_repeated_query_joins_its_request_unless_search_id_is_per_visit(ids, expected):
    queries = ["tea", "rice", "tea"]
    rows = [("u", get_time(0, 10 * n), queries[n], ids[n]) for n in range(3)]
    assert find_requests(build_events(rows)).row_requests.tolist() == expected


def test_derived_search_ids_equal_those_of_format_1(spark):
    rows = [(f"u{n}", get_time(0, n), f"红 {n}", None if n else "logged") for n in range(40)]
    events = build_events(rows)
    expression = (
        "coalesce(search_id, concat_ws('-', hex(unix_micros(ts)), hex(xxhash64(user_id, query))))"
    )
    expected = [row[0] for row in spark.createDataFrame(events).selectExpr(expression).collect()]
    assert fill_search_ids(events).to_pylist() == expected
