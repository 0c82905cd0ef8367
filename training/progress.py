"""How far the innermost loop of training is. Importing this does not import torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class LoopProgress:
    """The loop adds to `done`."""

    total: int
    unit: str
    done: int = 0


_active_loops: list[LoopProgress] = []


@contextmanager
def track_loop(total: int, unit: str) -> Iterator[LoopProgress]:
    """Make `get_loop_progress` report on a loop of `total` `unit`, until the block ends."""
    _active_loops.append(progress := LoopProgress(total, unit))
    try:
        yield progress
    finally:
        _active_loops.remove(progress)


def get_loop_progress() -> tuple[int, int, str] | None:
    """Return the done and total counts and the unit, or None outside a loop. Any thread may ask."""
    return next(((loop.done, loop.total, loop.unit) for loop in _active_loops[-1:]), None)
