"""Timing whole commands, of this checkout or of the last release."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import psutil

RELEASE = "e7368b4"


@dataclass
class Timing:
    seconds: float = 0.0
    peak_gb: float = 0.0  # the resident memory of all its processes
    step_starts: dict[str, float] = field(default_factory=dict)  # by the step's first word

    def __str__(self):
        steps = ", ".join(f"{step} at {start:.0f}" for step, start in self.step_starts.items())
        return f"{self.seconds:.1f} s, {self.peak_gb:.1f} GB" + (f" ({steps})" if steps else "")


def time_python(*arguments, environment=None):
    """Run `python` with these arguments, and return its Timing."""
    timing, started = Timing(), time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    process = psutil.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    threading.Thread(target=_sample_memory, args=(process, timing), daemon=True).start()
    lines = []
    for line in process.stderr:
        if line.endswith("...\n"):
            timing.step_starts.setdefault(line.partition(" ")[0], time.perf_counter() - started)
        lines.append(line)
    exit_code = process.wait()
    timing.seconds = time.perf_counter() - started
    if exit_code:
        raise RuntimeError(f"{command} exited {exit_code}:\n{''.join(lines)}")
    return timing


def time_safro(*arguments):
    """Return the Timing of a `safro` command."""
    return time_python("-m", "safro_cli", *arguments)


def time_release(*arguments):
    """Return the Timing of a `safro` command of RELEASE, on this environment's libraries."""
    return time_python("-m", "safro_cli", *arguments, environment=create_release_environment())


def create_release_environment():
    """Return the environment in which `python` imports RELEASE instead of this checkout."""
    return os.environ | {"PYTHONPATH": export_release(RELEASE).name, "PYTHONSAFEPATH": "1"}


def print_ratio(name, timing, baseline_name, baseline):
    """Print both timings, and how many times faster the first is."""
    print(f"{name}: {timing}\n  {baseline_name}: {baseline}")
    print(f"  {baseline.seconds / timing.seconds:.2f} times faster", flush=True)


@cache
def export_release(commit):
    """Return a temporary directory that holds the files of `commit`."""
    directory = tempfile.TemporaryDirectory()
    archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", directory.name], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", directory.name], check=True)
    return directory


def _sample_memory(process, timing):
    while not timing.seconds:
        with suppress(psutil.Error):
            processes = [process, *process.children(recursive=True)]
            timing.peak_gb = max(timing.peak_gb, sum(p.memory_info().rss for p in processes) / 1e9)
        time.sleep(1)
