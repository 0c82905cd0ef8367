"""The `shard` partition of `examples`, which `etl` writes and `training` reads.

A shard holds some searches of one day, and its number encodes the day. In format 1 a shard held
searches of all days, and its number was small.
"""

from datetime import date, timedelta

MAX_SHARDS_PER_DAY = 10_000
_EPOCH = date(1970, 1, 1)


def get_first_shard(day: date) -> int:
    """Return the number of the first shard of `day`. Its other shards follow consecutively."""
    return (day - _EPOCH).days * MAX_SHARDS_PER_DAY


def get_shard_day(shard: int) -> date | None:
    """Return the day of all rows in `shard`, or None for a shard of format 1."""
    day_number = shard // MAX_SHARDS_PER_DAY
    return _EPOCH + timedelta(days=day_number) if day_number else None
