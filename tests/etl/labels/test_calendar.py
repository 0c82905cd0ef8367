import pytest

from etl.labels.calendar import Calendar
from etl.settings import LabelSettings
from tests.support.logs import get_day


@pytest.mark.parametrize("stray_days", [{}, {get_day(-9000): 1}])
def test_retention_is_unknown_on_a_thin_day_and_the_day_before(stray_days):
    user_counts = {get_day(number): 99 if number == 8 else 200 for number in range(12)}
    calendar = Calendar(stray_days | user_counts, get_day(11), LabelSettings())
    assert [n for n in range(12) if calendar.is_thin(get_day(n))] == [8]
    assert [n for n in range(12) if not calendar.has_known_retention(get_day(n))] == [7, 8, 11]
    assert [n for n in range(12) if calendar.is_final(get_day(n))] == [0, 1, 2, 3, 4]
