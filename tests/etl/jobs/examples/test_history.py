from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pytest

from etl.jobs.examples.history import HISTORY_COLUMNS, build_history_rows, compute_history
from etl.schemas import USER_DAYS
from tests.support.tables import build_rows

LAST_DAY = date(2026, 3, 30)


def build_user_days(rows):
    """`rows` are (days before LAST_DAY, searches, follow-ups, log gap sum) of one user."""
    values = [("u", LAST_DAY - timedelta(days=age), *totals) for age, *totals in rows]
    return build_rows(USER_DAYS, [dict(zip(HISTORY_COLUMNS, v, strict=True)) for v in values])


def test_compute_history_uses_only_the_window():
    rows = [(28, 9, 0, 9.0), (27, 4, 1, 6.0), (7, 1, 0, 0.0), (6, 2, 1, 2.0), (-1, 5, 4, 1.0)]
    history = compute_history(pa.array(["new", "u"]), [build_user_days(rows)], LAST_DAY)
    assert np.isnan(history[0]).all()
    assert history[1].tolist() == pytest.approx([1, 3, 2, 7, 6, 2 / 7, 8 / 4])


def test_history_rows_equal_the_features_of_examples():
    user_days = build_user_days([(3, 4, 1, 6.0), (20, 2, 1, 2.0)])
    user_features = pa.table({"user_id": ["u", "idle"], "tenure": [5.0, 9.0]})
    idle, served = build_history_rows(user_days, user_features, LAST_DAY).to_pylist()
    (trained,) = compute_history(pa.array(["u"]), [user_days], LAST_DAY).tolist()
    assert list(served.values()) == ["u", *trained, 5]
    assert list(idle.values()) == ["idle", *[None] * len(trained), 9]
