"""The default `through`: the last complete day, which a few rows with a wrong clock cannot move."""

from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from statistics import median_high

import numpy as np
import pyarrow as pa

from etl.arrays import hash_strings
from etl.labels.population import split_by_day

_MIN_USER_SHARE = 0.01  # of a usual day's users
_USUAL_DAY_COUNT = 28
_GAP = timedelta(days=7)
_SKETCH_SIZE = 1024  # counts are exact below this, and have a 3% standard error above

type UserSketch = np.ndarray  # the smallest distinct uint64 hashes of a set of users, sorted


def sketch_users(user_ids: pa.Array | pa.ChunkedArray) -> UserSketch:
    """Return the k-minimum-values sketch of `user_ids`."""
    return merge_sketches(hash_strings(user_ids.unique()).view(np.uint64))


def sketch_days(rows: pa.Table) -> Iterator[tuple[date, UserSketch]]:
    """Yield each `day` of `rows` with the sketch of its `user_id` values."""
    for day, day_rows in split_by_day(rows.select(["day", "user_id"])):
        yield day, sketch_users(day_rows["user_id"])


def merge_sketches(*sketches: UserSketch) -> UserSketch:
    """Return the sketch of the union of the users in `sketches`."""
    return np.sort(np.unique(np.concatenate(sketches)))[:_SKETCH_SIZE]


def infer_through(
    sketches: Mapping[date, UserSketch],
    today: date,
    published_through: date | None = None,
    published_user_counts: Mapping[date, int] | None = None,
) -> date:
    """Return the day before the log's last plausible day, from `published_through` to yesterday.

    A day is implausible if it has under 1% of the median users of the days before it, or if it
    and the days since a gap of a week have only one user.

    Args:
        sketches: The users of each day after `published_through`. Not empty on a first run.
        today: The current date in the lake's time zone.
        published_through: The lake's `through`, or None on a first run.
        published_user_counts: The number of users of each day up to `published_through`.
    """
    user_counts = [count for _, count in sorted((published_user_counts or {}).items())]
    last_day = previous_day = published_through or min(sketches)
    users_since_gap: UserSketch | None = None
    for day, sketch in sorted(sketches.items()):
        if day - previous_day > _GAP:
            users_since_gap = sketch
        elif users_since_gap is not None:
            users_since_gap = merge_sketches(users_since_gap, sketch)
        previous_day, user_count = day, _estimate_user_count(sketch)
        is_isolated = users_since_gap is not None and len(users_since_gap) == 1
        usual_count = median_high(user_counts[-_USUAL_DAY_COUNT:] or [0])
        if not is_isolated and user_count >= _MIN_USER_SHARE * usual_count:
            last_day, users_since_gap = day, None
            user_counts.append(user_count)
    return max(min(last_day, today) - timedelta(days=1), published_through or date.min)


def _estimate_user_count(sketch: UserSketch) -> int:
    if len(sketch) < _SKETCH_SIZE:
        return len(sketch)
    return round((_SKETCH_SIZE - 1) * 2**64 / int(sketch[-1]))
