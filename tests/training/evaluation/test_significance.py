"""The significance level under repeated testing."""

from datetime import date, timedelta
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from training.evaluation.significance import WINDOW_DAYS, allocate_level

RATE = 0.05


def allocate_levels(day_numbers):
    days = [date(2026, 1, 1) + timedelta(days=number) for number in day_numbers]
    return [allocate_level(RATE, day, days[:index]) for index, day in enumerate(days)]


@given(st.lists(st.integers(0, 25) | st.integers(0, 1), min_size=1, max_size=80))
def test_levels_of_any_30_days_sum_to_at_most_the_rate(gaps):
    days = list(accumulate(gaps))
    tests = list(zip(days, allocate_levels(days), strict=True))
    for start in days:
        assert sum(t.level for day, t in tests if start <= day < start + WINDOW_DAYS) <= RATE


def test_level_does_not_decay_over_a_year_of_nights():
    first, second, *_, last = allocate_levels(range(365))
    assert (first.number, second.number, last.number) == (1, 2, WINDOW_DAYS)
    assert first.level > second.level == last.level == pytest.approx(0.0009)


def test_weekly_tests_get_seven_times_the_nightly_level():
    assert allocate_levels([0, 7, 14])[-1].level == pytest.approx(7 * 0.0009)


def test_each_retry_on_the_same_data_gets_a_lower_level():
    levels = [test.level for test in allocate_levels([0, 0, 0])]
    assert levels[0] > levels[1] > levels[2] > 0
