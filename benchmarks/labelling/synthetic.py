"""A large query log with skewed users and a long tail of queries, one Parquet file a day."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

FIRST_DAY, DAYS = date(2026, 1, 5), 35
_WORDS = 50_000
_MEAN_VISIT = 3


def write_log(
    directory: Path, row_count: int, days: int, seed: int = 0, one_user_rows: int = 0
) -> Path:
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True)
    letters = rng.integers(ord("a"), ord("z") + 1, (_WORDS, 9), np.uint8)
    letters[np.arange(9) >= rng.integers(3, 10, (_WORDS, 1))] = 0
    words = pa.array(letters.view("S9").ravel().astype(str))
    activity = rng.lognormal(0, 1.3, max(row_count * DAYS // days // 25, 10))
    for number in range(days):
        day = FIRST_DAY + timedelta(days=number)
        table = _generate_day(
            rng, row_count // days, activity / activity.sum(), words, day, one_user_rows // days
        )
        pq.write_table(table, directory / f"{day}.parquet")
    return directory


def _generate_day(rng, row_count, activity, words, day, one_user_rows):
    starts_visit = rng.random(row_count) < 1 / _MEAN_VISIT
    starts_visit[0] = True
    visit, first = np.cumsum(starts_visit) - 1, np.flatnonzero(starts_visit)
    user = rng.choice(len(activity), len(first), p=activity)[visit]
    user[:one_user_rows] = 0
    elapsed = np.cumsum(rng.lognormal(4, 1.5, row_count))
    second = (rng.uniform(0, 86_400, len(first))[visit] + elapsed - elapsed[first][visit]) % 86_400

    def sample_words(change_rate):
        """Return a word per request. A visit keeps its word, or changes it at `change_rate`."""
        changes = starts_visit | (rng.random(row_count) < change_rate)
        return words.take((_WORDS ** rng.random(row_count)).astype(int)[np.cumsum(changes) - 1] - 1)

    # In whole seconds, the release and the baselines have the same keystroke rule as SaFRO.
    us = ((day - date(1970, 1, 1)).days * 86_400 + second.astype(np.int64)) * 1_000_000
    columns = {
        "user_id": pc.binary_join_element_wise("user-", pa.array(user).cast(pa.string()), ""),
        "ts": pa.array(us, pa.timestamp("us", "UTC")),
        "query": pc.binary_join_element_wise(sample_words(0.5), sample_words(0.85), " "),
    }
    return pa.table(columns).sort_by("ts")
