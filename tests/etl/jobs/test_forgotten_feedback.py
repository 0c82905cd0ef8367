"""Which feedback belongs to a forgotten user, where search ids restart every day."""

import pytest

from etl.jobs.forget.denylist import Denylist
from etl.jobs.forget.feedback_rows import mark_forgotten_feedback
from etl.schemas import FORGOTTEN
from tests.support.logs import get_day
from tests.support.shop_feedback import WEEK_S, build_tables, create_order, create_request
from tests.support.tables import build_rows

DAY_S, NOON = 86_400, 43_200
UUID = "1b4e28ba-2fa1-11d2-883f-0016d3cca427"
OTHERS = [create_request("17", "bob", NOON), create_request("17", "cy", 2 * DAY_S + NOON)]


def create_denylist():
    """Ann made the request 17 at noon of day 1, and one with a UUID."""
    _, events = build_tables([], [create_request(id_, "ann", DAY_S + NOON) for id_ in ("17", UUID)])
    denylist = Denylist(b"k" * 32).with_users(["ann"])
    return denylist.with_entries(denylist.digest_searches(events))


def is_forgotten(order, requests=OTHERS, denylist=None):
    tables = build_tables([order], requests)
    return mark_forgotten_feedback(*tables, denylist or create_denylist(), WEEK_S).item()


@pytest.mark.parametrize(
    ("second", "columns", "expected"),
    [
        pytest.param(NOON + 9, {}, False, id="the day before"),
        pytest.param(DAY_S + 9, {}, False, id="precedes the request"),
        pytest.param(DAY_S + NOON + 9, {}, True, id="joins"),
        pytest.param(2 * DAY_S + 9, {}, True, id="joins, a day later"),
        pytest.param(2 * DAY_S + NOON + 9, {}, False, id="the day after"),
        pytest.param(DAY_S + NOON + 9, {"user_id": "bob"}, False, id="names another user"),
        pytest.param(None, {}, False, id="no time"),
        pytest.param(30 * DAY_S, {"search_id": UUID}, True, id="unshared id, outside the window"),
        pytest.param(None, {"search_id": UUID.upper()}, True, id="upper case"),
        pytest.param(2 * DAY_S, {"search_id": UUID, "user_id": "account 7"}, True, id="logged in"),
    ],
)
def test_only_feedback_that_joins_a_forgotten_request_is_marked(second, columns, expected):
    assert is_forgotten(create_order(40, second, **{"search_id": "17"} | columns)) == expected


def test_replaced_day_may_give_a_forgotten_search_id_to_another_user():
    order = create_order(40, DAY_S + NOON + 300, "17")
    renumbered = [*OTHERS, create_request("17", "dee", DAY_S + NOON - 60)]
    denylist = create_denylist().with_replaced_days([get_day(1)])
    assert is_forgotten(order, renumbered)
    assert is_forgotten(order, OTHERS, denylist)
    assert not is_forgotten(order, renumbered, denylist)


def test_entry_of_format_2_has_only_a_day():
    rows = [row | {"ts": None} for row in create_denylist().to_rows().to_pylist()]
    denylist = Denylist(b"k" * 32).with_entries(build_rows(FORGOTTEN, rows))
    orders = [create_order(40, day * DAY_S + NOON + 9, "17") for day in range(3)]
    assert [is_forgotten(order, denylist=denylist) for order in orders] == [False, True, False]
