"""Users' history features, from a window of 28 days of `user_days` and of a team's own table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.tables.staged_results import read_staged_results
from safro.history import HISTORY_FEATURES

HISTORY_COLUMNS = ("user_id", "day", "searches", "follow_ups", "log_gap_sum")
WINDOW_DAYS, _RECENT_DAYS = 28, 7


@dataclass(frozen=True)
class StagedUserFeatures:
    """The files with each user's `names` as of `day`; see `UserFeatureTable.stage_days`."""

    day: date
    names: Sequence[str] = ()
    files: Sequence[str] = ()

    def read_values(self, user_ids: pa.Array) -> np.ndarray:
        """Return float32 [users, names]; see `look_up_features`."""
        parts = (read_staged_results([file], self.day) for file in self.files)
        return look_up_features(user_ids, parts, self.names)


def get_history_window(last_day: date) -> tuple[date, date]:
    """Return the first and the last day of the window that ends on `last_day`."""
    return last_day - timedelta(days=WINDOW_DAYS - 1), last_day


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
        keep = (users >= 0) & (ages >= 0) & (ages < WINDOW_DAYS)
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


def look_up_features(
    user_ids: pa.Array, parts: Iterable[pa.Table], names: Sequence[str]
) -> np.ndarray:
    """Return float32 [users, names] for the distinct `user_ids`, NaN if no part has the user."""
    features = np.full((len(user_ids), len(names)), np.nan, np.float32)
    for rows in parts:
        users = pc.index_in(rows["user_id"], user_ids).fill_null(-1).to_numpy()
        for index, name in enumerate(names):
            features[users[users >= 0], index] = rows[name].to_numpy()[users >= 0]
    return features


def build_history_rows(user_days: pa.Table, user_features: pa.Table, through: date) -> pa.Table:
    """Return the rows of the `history` table for the users of both tables.

    All `user_days` are in the window. `user_features` has `user_id`, then a team's own features.
    """
    ids = pa.concat_tables(rows.select(["user_id"]) for rows in (user_days, user_features))
    user_ids, names = pc.unique(ids["user_id"]).sort(), user_features.column_names[1:]
    history = compute_history(user_ids, [user_days.sort_by("day")], through)
    features = np.hstack([history, look_up_features(user_ids, [user_features], names)])
    columns = [pa.array(values, from_pandas=True) for values in features.T]  # NaN becomes null
    return pa.table([user_ids, *columns], names=["user_id", *HISTORY_FEATURES, *names])
