"""The significance level of each test, so that nightly testing does not promote by chance.

`evaluation.false_promotion_rate` is a budget for any 30 consecutive days of the log. It accrues
evenly by day, up to MAX_ACCRUED_DAYS, and a day with tests spends what has accrued. So the levels
of 30 days sum to at most the budget, and the level on night 365 equals the level on night 2.
"""

from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

WINDOW_DAYS = 30
MAX_ACCRUED_DAYS = 21  # what the first test against an incumbent gets
_FIRST_TEST_SHARE = 0.9  # of a day's budget; retries with other seeds or settings share the rest


class SignificanceLevel(NamedTuple):
    number: int  # among the tests of the last WINDOW_DAYS days, from 1
    level: float  # one-sided


def allocate_level(
    false_promotion_rate: float, day: date, earlier_days: Sequence[date]
) -> SignificanceLevel:
    """Return the number and level of a test on data through `day`.

    `earlier_days` has the last day of data of each earlier test against the same incumbent.
    """
    day = max([day, *earlier_days])
    ages = [(day - earlier).days for earlier in earlier_days]
    accrued_days = min([MAX_ACCRUED_DAYS, *(age for age in ages if age)])
    level = compute_level(false_promotion_rate, accrued_days, retry_count=ages.count(0))
    return SignificanceLevel(1 + sum(age < WINDOW_DAYS for age in ages), level)


def compute_level(false_promotion_rate: float, accrued_days: int, retry_count: int = 0) -> float:
    """Return the one-sided level of a test that follows `retry_count` others on its day."""
    budget = false_promotion_rate * accrued_days / (MAX_ACCRUED_DAYS + WINDOW_DAYS - 1)
    if not retry_count:
        return budget * _FIRST_TEST_SHARE
    return budget * (1 - _FIRST_TEST_SHARE) / (retry_count * (retry_count + 1))
