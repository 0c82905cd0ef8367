"""Maturity and ambiguous amounts, from the records of the feedback's days."""

from datetime import date

import pytest

from etl.feedback.maturity import find_last_mature_days, require_aggregations
from etl.jobs.feedback.day_records import summarize_feedback
from safro.errors import SettingsError
from safro.lake.feedback_records import FeedbackDay
from safro.lake.manifest import Manifest
from tests.support.logs import get_day
from tests.support.shop_feedback import build_tables, create_order, create_request, create_rules

DAY_S, DAY_COUNT, DAILY_REQUESTS = 86_400, 30, 20


def create_manifest(list_orders, rules=None, delivered_days=DAY_COUNT):
    """`list_orders` maps a request's day number and index to (amount, delay in seconds) pairs."""
    requests, orders = [], []
    for day in range(DAY_COUNT):
        for index in range(DAILY_REQUESTS):
            search_id, second = f"{day}-{index}", day * DAY_S + 1000 * index
            requests.append(create_request(search_id, second=second))
            orders += [create_order(a, second + s, search_id) for a, s in list_orders(day, index)]
    days = [get_day(number) for number in range(delivered_days)]
    records = summarize_feedback(*build_tables(orders, requests), days, rules or create_rules())
    feedback_days = {str(day): FeedbackDay() + record for day, record in records}
    return Manifest(through=get_day(DAY_COUNT - 1), feedback_days=feedback_days)


def count_immature_days(manifest, rules=None):
    last_day = find_last_mature_days(manifest, rules or create_rules())["revenue"]
    return 0 if last_day == date.max else (manifest.through - last_day).days


@pytest.mark.parametrize(
    ("get_delay_days", "expected"),
    [
        pytest.param(lambda day, index: 0, 0, id="prompt"),
        pytest.param(lambda day, index: 3 * (index % 2), 3, id="one arm is late"),
        pytest.param(
            lambda day, index: 3 * (day >= 25 and index < 2), 3, id="a new canary is late"
        ),
        pytest.param(lambda day, index: 3 * (day < 15), 0, id="no longer late"),
        pytest.param(lambda day, index: 5 * ((day, index) == (20, 0)), 0, id="one outlier"),
    ],
)
def test_days_are_immature_for_as_long_as_recent_delays(get_delay_days, expected):
    manifest = create_manifest(lambda *request: [(40, 300 + DAY_S * get_delay_days(*request))])
    assert count_immature_days(manifest) == expected


def test_feedback_outside_the_window_delays_no_day():
    rules = create_rules(window_days=1)
    manifest = create_manifest(lambda day, index: [(40, 300 + 3 * DAY_S * (index % 2))], rules)
    assert count_immature_days(manifest, rules) == 0
    outcomes = manifest.get_feedback_day(get_day(10)).objectives["revenue"].outcomes
    assert outcomes == {"matched": 10, "outside_window": 10}


@pytest.mark.parametrize(("missing_days", "expected"), [(2, 2), (12, 7)])
def test_days_whose_feedback_was_not_delivered_are_immature(missing_days, expected):
    manifest = create_manifest(lambda *_: [(40, 300)], delivered_days=DAY_COUNT - missing_days)
    assert count_immature_days(manifest) == expected


@pytest.mark.parametrize(("day_count", "daily_orders"), [(27, 2), (1, DAILY_REQUESTS)])
def test_irregular_feedback_is_not_taken_for_undelivered(day_count, daily_orders):
    manifest = create_manifest(lambda day, n: [(40, 300)] * (day < day_count and n < daily_orders))
    assert count_immature_days(manifest) == 0


@pytest.mark.parametrize(
    ("second_order", "is_affected", "is_refused"),
    [
        pytest.param((-40, 3000), lambda day, index: index < 5, True, id="refunds"),
        pytest.param((-40, 2 * DAY_S), lambda day, index: index < 5, True, id="later refunds"),
        pytest.param((25, 3000), lambda day, index: index < 5, True, id="second orders"),
        pytest.param((25, 3000), lambda day, index: index + day < 3, False, id="rare"),
        pytest.param((40, 301), lambda day, index: True, False, id="sent twice"),
    ],
)
def test_different_values_need_an_aggregation(second_order, is_affected, is_refused):
    manifest = create_manifest(
        lambda *request: [(40, 300)] + [second_order] * is_affected(*request)
    )
    require_aggregations(manifest, create_rules(aggregation="max"))
    if is_refused:
        with pytest.raises(SettingsError, match=r"feedback\.revenue\.aggregation"):
            require_aggregations(manifest, create_rules())
    else:
        require_aggregations(manifest, create_rules())
