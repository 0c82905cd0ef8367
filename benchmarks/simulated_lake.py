"""Simulated logs and lakes that the model benchmarks share, cached in the temporary directory."""

import tempfile
from pathlib import Path

from benchmarks.timing import time_safro
from safro_cli.simulator.log import write_log
from safro_cli.simulator.serving import create_fixed_policy
from safro_cli.simulator.sessions import simulate_sessions
from safro_cli.simulator.world import World

CACHE_DIRECTORY = Path(tempfile.gettempdir(), "safro-benchmarks")
CANDIDATES = 50
LABEL_OPTIONS = ("--set", "labels.related=lexical")
_DAY_COUNT = 22
_EXAMPLES_PER_USER = 34.5  # over those days


def create_log(search_count: int) -> Path:
    """Return a directory with one Parquet file per day, and about `search_count` examples."""
    directory = CACHE_DIRECTORY / f"log-{search_count}"
    if len(list(directory.glob("*.parquet"))) < _DAY_COUNT:
        user_count = round(search_count / _EXAMPLES_PER_USER)
        world, policy = World(0, CANDIDATES), create_fixed_policy(explore=0.2)
        write_log(simulate_sessions(world, policy, user_count, _DAY_COUNT, seed=0), str(directory))
    return directory


def create_labelled_lake(search_count: int) -> Path:
    """Return a lake with the labels of `create_log(search_count)`."""
    lake = CACHE_DIRECTORY / f"lake-{search_count}"
    if not (lake / "manifest.json").exists():
        time_safro("label", create_log(search_count), "--lake", lake, *LABEL_OPTIONS)
    return lake
