"""Progress of long steps: a live line on a terminal, and a periodic message in a log."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from etl.engine.progress import get_task_progress
from training.progress import get_loop_progress

logger = logging.getLogger(__name__)

TERMINAL_INTERVAL_S = 0.5
LOG_INTERVAL_S = 30
CLEAR_LINE = "\r\x1b[K"

_active_steps: list[StepProgress] = []


class StepProgress:
    """How far a step is: its innermost training loop, or else the tasks of its Spark jobs."""

    def __init__(self) -> None:
        self._started_at = time.monotonic()

    def format_line(self) -> str:
        """Return a line such as "  12 of 40 tasks (30%), 8 s"."""
        elapsed = f"{time.monotonic() - self._started_at:.0f} s"
        if loop := get_loop_progress():
            done, total, unit = loop
        elif tasks := get_task_progress():
            (done, total), unit = tasks, "tasks"
        else:
            return f"  {elapsed}"
        return f"  {done:,} of {total:,} {unit} ({done / max(total, 1):.0%}), {elapsed}"


@contextmanager
def log_step(title: str) -> Iterator[StepProgress]:
    """Log `title`, then show the step's progress until the block ends."""
    logger.info(f"{title} ...")
    progress, finished = StepProgress(), threading.Event()
    is_live = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)

    def show_progress() -> None:
        while not finished.wait(TERMINAL_INTERVAL_S if is_live else LOG_INTERVAL_S):
            if _active_steps[-1] is not progress:
                continue  # a nested step is showing its own
            if is_live:
                print(CLEAR_LINE + progress.format_line(), end="", file=sys.stderr, flush=True)
            else:
                logger.info(progress.format_line())

    _active_steps.append(progress)
    thread = threading.Thread(target=show_progress, daemon=True)
    thread.start()
    try:
        yield progress
    finally:
        finished.set()
        thread.join()
        _active_steps.remove(progress)
        if is_live:
            print(CLEAR_LINE, end="", file=sys.stderr, flush=True)
