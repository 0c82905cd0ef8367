import pyarrow as pa
import pytest

from etl.labels.through import infer_through, merge_sketches, sketch_users
from tests.support.logs import get_day


def sketch_days(users_by_day):
    """Return sketches from day numbers to a number of users, or to a list of user ids."""
    return {
        get_day(number): sketch_users(
            pa.array([f"u{n}" for n in range(users)] if isinstance(users, int) else users)
        )
        for number, users in users_by_day.items()
    }


@pytest.mark.parametrize(
    ("users_by_day", "expected"),
    [
        ({0: 5}, -1),
        ({0: 2, 1: 2, 2: 1}, 1),
        ({0: 2, 1: 2, 2: 1, 90: ["fast"]}, 1),
        ({0: 2, 1: 2, 90: ["fast"], 91: ["fast"], 92: ["fast"]}, 0),
        ({0: 2, 1: 2, 50: ["fast"], 90: ["faster"]}, 0),
        ({0: 2, 1: 2, 90: ["a"], 91: ["b"]}, 90),
        ({0: 2, 1: 2, 90: 2}, 89),
        ({0: 5000, 1: 5000, 2: 40}, 0),
        ({0: 5000, 1: 5000, 2: 60}, 1),
        ({-9000: 1, 0: 5000, 1: 5000, 30: 20}, 0),
    ],
)
def test_through_precedes_the_last_plausible_day(users_by_day, expected):
    assert infer_through(sketch_days(users_by_day), today=get_day(365)) == get_day(expected)


def test_through_excludes_the_current_day():
    assert infer_through(sketch_days({0: 9, 1: 9, 2: 9}), today=get_day(1)) == get_day(0)


@pytest.mark.parametrize(
    ("users_by_day", "expected"), [({}, 5), ({6: 300, 7: 2}, 5), ({6: 300, 7: 3}, 6), ({20: 1}, 5)]
)
def test_through_uses_the_published_days_as_reference(users_by_day, expected):
    published = {get_day(number): 300 for number in range(6)}
    through = infer_through(sketch_days(users_by_day), get_day(365), get_day(5), published)
    assert through == get_day(expected)


def test_sketches_do_not_depend_on_how_users_are_split():
    user_ids = pa.array(map(str, range(5000)))
    parts = [(get_day(0), sketch_users(part)) for part in (user_ids[:3000], user_ids[2000:])]
    assert (
        merge_sketches(*(sketch for _, sketch in parts)).tolist() == sketch_users(user_ids).tolist()
    )
