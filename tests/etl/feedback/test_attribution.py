from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.feedback.attribution import MatchOutcome, attribute_feedback
from etl.schemas import EVENTS, FEEDBACK
from tests.support.logs import START
from tests.support.tables import build_rows

WINDOW_S = 1000


def build_table(table, rows):
    """`rows` are (search id, user id, second) tuples."""
    return build_rows(
        table,
        [
            {
                "search_id": search_id,
                "user_id": user_id,
                "ts": None if second is None else START + timedelta(seconds=second),
            }
            for search_id, user_id, second in rows
        ],
    )


def attribute_rows(feedback, requests):
    """Return the index of each row's request, or the name of the reason for which it has none."""
    tables = build_table(FEEDBACK, feedback), build_table(EVENTS, requests)
    pairs = zip(*attribute_feedback(*tables, WINDOW_S), strict=True)
    return [MatchOutcome(outcome).name if outcome else index for index, outcome in pairs]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (("s", None, 10), 0),
        (("s", None, 500), 1),  # the reused id's latest request
        (("s", None, 490), 0),  # an earlier request wins over clock skew
        (("s", "a", 600), 0),
        (("s", "b", 440), 1),  # clock skew
        (("s", "b", 439), 0),  # no request of this user is eligible, and one other is
        (("s", None, -61), "OUTSIDE_WINDOW"),
        (("s", "a", 1000), 0),
        (("s", "a", 1001), 1),
        (("t", "a", 1001), "OUTSIDE_WINDOW"),
        (("s", "c", 10), 0),
        (("s", "c", 600), "AMBIGUOUS"),
        (("s", None, None), "AMBIGUOUS"),
        (("s", "b", None), 1),
        (("t", None, None), 2),
        ((None, "a", 10), "UNKNOWN_SEARCH"),
        (("unknown", None, 10), "UNKNOWN_SEARCH"),
    ],
)
def test_attribute_feedback_joins_the_request_that_it_follows(row, expected):
    requests = [("s", "a", 0), ("s", "b", 500), ("t", "a", 0), (None, "a", 0)]
    assert attribute_rows([row], requests) == [expected]


IDS, USERS, SECONDS = st.sampled_from("stu"), st.sampled_from("ab"), st.integers(0, 60)


@given(
    st.lists(st.tuples(IDS, st.none() | USERS, st.none() | SECONDS.map(lambda n: n * 30))),
    st.lists(st.tuples(IDS, USERS, SECONDS.map(lambda n: n * 30)), unique_by=lambda r: r[::2]),
)
def test_attribute_feedback_equals_a_linear_scan(feedback, requests):
    def scan_requests(search_id, user_id, second):
        times = {index: r[2] for index, r in enumerate(requests) if r[0] == search_id}
        eligible = [n for n, t in times.items() if second is None or -60 <= second - t <= WINDOW_S]
        if not eligible:
            return "OUTSIDE_WINDOW" if times else "UNKNOWN_SEARCH"
        own = [index for index in eligible if user_id in (None, requests[index][1])]
        if second is None or not own:
            return (own or eligible)[0] if len(own or eligible) == 1 else "AMBIGUOUS"
        earlier = [index for index in own if times[index] <= second]
        return max(earlier, key=times.get) if earlier else min(own, key=times.get)

    assert attribute_rows(feedback, requests) == [scan_requests(*row) for row in feedback]
