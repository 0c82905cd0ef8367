"""Fitting a run's outcome model in a child process, while the parent trains the policy.

A fit takes many small steps, which threads cannot share. The result is the same in any process.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from etl.tables.lake import Lake
from safro_pipeline.run_record import Run
from safro_pipeline.steps.runs import load_run, load_training_context

_MIN_VALIDATION_SEARCHES = 10_000  # a smaller fit is not worth importing torch again

type PrefetchedModel = Callable[[], bytes | None]


@contextmanager
def prefetch_outcome_model(lake: Lake, run: Run) -> Iterator[PrefetchedModel]:
    """Yield a function that waits for the serialized model.

    It returns None if a child would not help, or failed. The caller then fits the model itself,
    and so reports the cause of a failure.
    """
    is_small = run.data.searches["validation"] < _MIN_VALIDATION_SEARCHES
    if run.evaluation or is_small or os.process_cpu_count() == 1:
        yield lambda: None
        return
    command = [sys.executable, "-P", "-m", __name__, lake.location, run.run_id]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:

        def wait_for_model() -> bytes | None:
            model = child.communicate()[0]
            return None if child.returncode else model

        try:
            yield wait_for_model
        finally:
            child.kill()


def _print_outcome_model(lake: Lake, run_id: str) -> None:
    # Standard output is kept for the model alone, whatever a library prints.
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        from training.algorithms.reward_model import train_outcome_model

        context = load_training_context(lake, load_run(lake, {}, run_id, None))
        output.write(train_outcome_model(context)[0].to_bytes())


if __name__ == "__main__":
    _print_outcome_model(Lake(sys.argv[1]), sys.argv[2])
    os._exit(0)  # the parent is waiting, and torch's teardown takes a second
