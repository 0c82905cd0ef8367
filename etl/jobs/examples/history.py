"""Users' history features, from a window of 28 days of `user_days`."""

from collections.abc import Iterable
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safro.history import HISTORY_FEATURES

HISTORY_COLUMNS = ("user_id", "day", "searches", "follow_ups", "log_gap_sum")
_WINDOW_DAYS, _RECENT_DAYS = 28, 7


def get_history_window(last_day: date) -> tuple[date, date]:
    """Return the first and the last day of the window that ends on `last_day`."""
    return last_day - timedelta(days=_WINDOW_DAYS - 1), last_day


def compute_history(
    user_ids: pa.Array, user_days: Iterable[pa.Table], last_day: date
) -> np.ndarray:
    """Return float32 [users, HISTORY_FEATURES] for the window that ends on `last_day`.

    `user_ids` are distinct, and `user_days` are batches with HISTORY_COLUMNS, in the order of
    their days. A user with no search in the window gets NaN.
    """
    sums, idle_days = np.zeros((6, len(user_ids))), np.full(len(user_ids), np.inf)
    for rows in user_days:
        users = pc.index_in(rows["user_id"], user_ids).fill_null(-1).to_numpy()
        ages = pc.days_between(rows["day"], last_day).to_numpy()
        keep = (users >= 0) & (ages >= 0) & (ages < _WINDOW_DAYS)
        users, ages = users[keep], ages[keep]
        searches, follow_ups, log_gaps = (rows[n].to_numpy()[keep] for n in HISTORY_COLUMNS[2:])
        is_recent = ages < _RECENT_DAYS
        terms = (
            is_recent,
            np.ones(len(users)),
            searches * is_recent,
            searches,
            follow_ups,
            log_gaps,
        )
        for total, values in zip(sums, terms, strict=True):
            np.add.at(total, users, values.astype(float))
        np.minimum.at(idle_days, users, ages.astype(float))
    recent_days, active_days, recent_searches, searches, follow_ups, log_gaps = sums
    features = {
        "active_days_7": recent_days,
        "active_days_28": active_days,
        "searches_7": recent_searches,
        "searches_28": searches,
        "idle_days": idle_days,
        "follow_up_rate": follow_ups / np.maximum(searches, 1),
        "mean_log_gap": log_gaps / np.maximum(searches - active_days, 1),
    }
    history = np.column_stack([features[name] for name in HISTORY_FEATURES]).astype(np.float32)
    history[active_days == 0] = np.nan
    return history


def build_history_rows(user_days: pa.Table, through: date) -> pa.Table:
    """Return the rows of the `history` table for the users of `user_days`, all in the window."""
    user_ids = pc.unique(user_days["user_id"]).sort()
    features = compute_history(user_ids, [user_days.sort_by("day")], through)
    return pa.table([user_ids, *features.T], names=["user_id", *HISTORY_FEATURES])
