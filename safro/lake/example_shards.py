"""The `shard` partition of `examples`: some searches of one day, which its number encodes."""

from datetime import date, timedelta

MAX_SHARDS_PER_DAY = 10_000
_EPOCH = date(1970, 1, 1)


def get_first_shard(day: date) -> int:
    """Return the number of the first shard of `day`. Its other shards follow consecutively."""
    return (day - _EPOCH).days * MAX_SHARDS_PER_DAY


def get_shard_day(shard: int) -> date:
    """Return the day that `shard` is numbered for."""
    return _EPOCH + timedelta(days=shard // MAX_SHARDS_PER_DAY)
