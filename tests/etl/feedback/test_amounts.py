"""The amount of each request, as readouts receive it. `examples` calls the same functions."""

from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.feedback.rules import FeedbackRules
from etl.jobs.user_sums.sources import sum_request_feedback
from tests.support.shop_feedback import build_tables, create_order, create_request, create_rules

UUID = "1b4e28ba-2fa1-11d2-883f-0016d3cca427"
LATER = 3300


def compute_tables(orders, requests, rules):
    tables = {"amounts": []}
    for name, rows in sum_request_feedback(*build_tables(orders, requests), rules, date.max):
        tables.setdefault(name, []).extend(rows.to_pylist())
    return tables


def compute_revenue(orders, request=None, **settings):
    tables = compute_tables(orders, [request or create_request()], create_rules(**settings))
    return sum(row["value"] for row in tables["amounts"])


@pytest.mark.parametrize(
    ("orders", "expected"),
    [
        pytest.param([(40, 300), (-40, LATER)], 0, id="refund"),
        pytest.param([(40, 300), (-15, LATER), (-5, 2 * LATER)], 20, id="partial refunds"),
        pytest.param([(40, 300), (25, LATER)], 65, id="second order"),
        pytest.param([(40, 300), (40, LATER)], 80, id="second order at one price"),
        pytest.param([(40, 300), (40, 301), (40, 330)], 40, id="sent three times"),
        pytest.param([(40, 300), (40, None)], 40, id="sent again with no time"),
        pytest.param([(-40, 300)], -40, id="negative"),
        pytest.param([(40, 300), (float("inf"), LATER), (None, LATER)], 40, id="not finite"),
    ],
)
def test_sum_adds_distinct_events(orders, expected):
    assert compute_revenue([create_order(*o) for o in orders], aggregation="sum") == expected


@pytest.mark.parametrize(
    ("orders", "expected"),
    [
        pytest.param([(40, 300, "x"), (40, 300, "y")], 80, id="two orders at once"),
        pytest.param([(40, 300, "x"), (40, LATER, "x")], 40, id="page reloaded"),
        pytest.param([(40, 300, "x"), (-40, LATER, "x")], 0, id="refund with its order's id"),
        pytest.param([(40, 300, None), (40, 300, "x")], 40, id="stored before ids were read"),
    ],
)
def test_event_id_tells_events_apart(orders, expected):
    rows = [create_order(amount, second, event_id=id_) for amount, second, id_ in orders]
    assert compute_revenue(rows, aggregation="sum") == expected


@pytest.mark.parametrize(
    ("aggregation", "amounts", "expected"),
    [
        ("max", [10, 30, 20], 30),
        ("max", [-10, 0], -10),
        (None, [1, 1, 0], 1),
        (None, [40, 40], 40),
        (None, [40, -15], 25),
    ],
)
def test_other_aggregations(aggregation, amounts, expected):
    orders = [create_order(amount, LATER * n) for n, amount in enumerate(amounts)]
    assert compute_revenue(orders, aggregation=aggregation) == expected


def test_value_in_the_log_is_refunded_and_not_counted_twice():
    request = create_request(feedback={"revenue": [40, 7, 1000]})
    orders = [create_order(40), create_order(-15, LATER)]
    assert compute_revenue(orders, request, aggregation="sum") == 40 + 7 - 15


def test_request_that_lists_no_item_keeps_each_items_amount():
    orders = [create_order(40), create_order(40, 301), create_order(5, item_id="z")]
    assert compute_revenue(orders, create_request(item_ids=None, positions=None)) == 45


ORDERS = st.builds(
    create_order,
    st.sampled_from([40, 25.1, -40]),
    st.sampled_from([None, 300, 330, LATER]),
    event_id=st.sampled_from([None, "x", "y"]),
    item_id=st.sampled_from("abc"),
)


@given(st.lists(ORDERS, max_size=8), st.sampled_from(["sum", "max", None]), st.randoms())
def test_amount_depends_on_neither_order_nor_copies(orders, aggregation, rng):
    copies = rng.sample(2 * orders, 2 * len(orders))
    expected = compute_revenue(orders, aggregation=aggregation)
    assert compute_revenue(copies, aggregation=aggregation) == expected


def test_each_objective_has_its_own_window():
    orders = [create_order(0, 3 * 86_400, feedback={"revenue": 40, "click": 1})]
    rules = FeedbackRules(86_400, create_rules(window_days=3).settings)
    tables = compute_tables(orders, [create_request()], rules)
    assert [(row["objective"], row["value"]) for row in tables["amounts"]] == [("revenue", 40)]
    assert [row["matched"] for row in tables["matches"]] == [False, True]


@pytest.mark.parametrize(
    ("search_id", "order", "expected"),
    [
        pytest.param("s", {"user_id": "account 7"}, 40, id="login at checkout"),
        pytest.param(UUID, {"search_id": UUID.upper()}, 40, id="upper-case feedback"),
        pytest.param(UUID.upper(), {"search_id": UUID}, 40, id="upper-case log"),
        pytest.param("s", {"item_id": UUID.upper()}, 40, id="upper-case item"),
        pytest.param("aB3", {"search_id": "Ab3"}, 0, id="base 62"),
    ],
)
def test_feedback_joins_an_unambiguous_search_id(search_id, order, expected):
    request = create_request(search_id, item_ids=["a", UUID, "c"])
    assert compute_revenue([create_order(40, **order)], request) == expected


def test_misses_are_counted_under_the_nearest_request_or_their_own_user():
    requests = [create_request(), create_request("t", "bob"), create_request("t", "cy", 100)]
    orders = [
        create_order(1),
        create_order(2, item_id="c"),
        create_order(3, 8 * 86_400),
        create_order(4, search_id="t", user_id="account 7"),
        create_order(5, search_id="unknown", user_id="dee"),
        create_order(6, search_id="unknown"),
    ]
    tables = compute_tables(orders, requests, create_rules())
    matches = [(row["user_id"], row["matched"]) for row in tables["matches"]]
    assert matches == [("ann", True), *((name, False) for name in ("ann", "ann", "cy", "dee"))]
    assert [row["value"] for row in tables["amounts"]] == [1]
