"""Labelling a log with candidates, and one more night of `safro run`, against the release.

python -m benchmarks.candidates [parquet|jsonl]... [--searches N]
"""

import tempfile
from pathlib import Path

import click
import duckdb

from benchmarks.labelling.totals import assert_same_labels
from benchmarks.simulated_lake import create_log
from benchmarks.timing import print_ratio, time_release, time_safro


def compare_command(name, directory, *command):
    """Run the command on a lake of each version, in `directory`."""
    timing = time_safro(*command, "--lake", directory / "lake")
    print_ratio(name, timing, "release", time_release(*command, "--lake", directory / "release"))
    assert_same_labels(directory / "lake", directory / "release")


def measure_parquet(directory, log):
    *history, night = sorted(log.iterdir())
    compare_command("label, Parquet", directory, "label", *history)
    # A nightly job has yesterday's check and examples.
    compare_command("first check", directory, "check", "--days", 1)
    compare_command("first examples", directory, "train", "--step", "examples", "--run-id", "old")
    compare_command("one more night of run", directory, "run", night)


def measure_json_lines(directory, log):
    path = directory / "log.jsonl"
    duckdb.execute(f"SET TimeZone = 'UTC'; COPY (FROM '{log}/*.parquet') TO '{path}'")
    compare_command(
        f"label, {path.stat().st_size / 1e9:.1f} GB of JSON Lines", directory, "label", path
    )


PARTS = {"parquet": measure_parquet, "jsonl": measure_json_lines}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--searches", "search_count", default=1_000_000, show_default=True)
def main(parts, search_count):
    for name in parts or PARTS:
        with tempfile.TemporaryDirectory() as directory:
            PARTS[name](Path(directory), create_log(search_count))


if __name__ == "__main__":
    main()
