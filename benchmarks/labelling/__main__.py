"""python -m benchmarks.labelling [PART]... [--rows N]"""

import tempfile
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

import click

from benchmarks.labelling.synthetic import DAYS, FIRST_DAY, write_log
from benchmarks.labelling.totals import assert_same_labels
from benchmarks.timing import print_ratio, time_python, time_release, time_safro

SPARK = ("-m", "benchmarks.labelling.plain_spark")
DUCKDB = ("-m", "benchmarks.labelling.plain_duckdb")
THROUGH = FIRST_DAY + timedelta(days=DAYS - 2)


@cache
def time_first_run(directory, name, row_count, one_user_rows=0):
    """Return the Timing of `safro label` on a new log."""
    log = write_log(directory / f"{name}-log", row_count, DAYS, 1, one_user_rows)
    return time_safro("label", log, "--lake", directory / name)


def measure_small(directory, row_count):
    files = sorted(write_log(directory / "small-log", 10_000, DAYS + 1, seed=4).iterdir())
    lake, old_lake = directory / "small", directory / "small-release"
    commands = {
        "label, 10,000 rows": ("label", *files[:-1]),
        "a second night": ("label", files[-1]),
        "check": ("check",),
    }
    for name, command in commands.items():
        timing = time_safro(*command, "--lake", lake)
        print_ratio(name, timing, "release", time_release(*command, "--lake", old_lake))
    assert_same_labels(lake, old_lake)
    print(f"label with nothing to do: {time_safro('label', '--lake', lake)}")
    print(f"status: {time_safro('status', '--lake', lake)}\nhelp: {time_safro('--help')}")


BASELINES = {
    "duckdb": lambda log, output: time_python(*DUCKDB, log, output, THROUGH),
    "labels_only": lambda log, output: time_python(*SPARK, "labels_only", log, output, THROUGH),
    "all_tables": lambda log, output: time_python(*SPARK, "all_tables", log, output, THROUGH),
}


def measure_baseline(name, directory, row_count):
    timing = time_first_run(directory, "usual", row_count)
    baseline = BASELINES[name](directory / "usual-log", directory / name)
    print_ratio(f"label, {row_count:,} rows", timing, name, baseline)
    assert_same_labels(directory / "usual", directory / name)


def measure_night(directory, row_count):
    """A backfill, and then one more day, against the release."""
    *history, night = sorted(write_log(directory / "night-log", row_count, DAYS, seed=3).iterdir())
    for name, files in ((f"label, {row_count:,} rows", history), ("one more night", [night])):
        timing = time_safro("label", *files, "--lake", directory / "night")
        baseline = time_release("label", *files, "--lake", directory / "night-release")
        print_ratio(name, timing, "release", baseline)
    assert_same_labels(directory / "night", directory / "night-release")


def measure_relatedness(directory, row_count):
    timing, log = time_first_run(directory, "usual", row_count), directory / "usual-log"
    for rule in ("lexical", "always"):
        other = time_safro("label", log, "--lake", directory / rule, f"--set=labels.related={rule}")
        print(f"{rule}: {other}; saves {1 - other.seconds / timing.seconds:.0%} of the command")


def measure_insights(directory, row_count):
    label = time_first_run(directory, "usual", row_count)
    timing = time_safro("insights", "--lake", directory / "usual")
    print_ratio(f"insights, {row_count:,} rows", timing, "label", label)


def measure_nightly(directory, row_count):
    """Each of the 181 days is as large as one of the usual log."""
    log, lake = directory / "long-log", directory / "long"
    *history, night = sorted(write_log(log, row_count // DAYS * 181, 181, seed=2).iterdir())
    backfill = time_safro("label", *history, "--lake", lake, "--through", history[-1].stem)
    print(f"backfill of 180 days: {backfill}")
    timing = time_safro("label", night, "--lake", lake, "--through", night.stem)
    baseline = time_python(*DUCKDB, log, directory / "long-duckdb", night.stem)
    print_ratio("one more night", timing, "DuckDB recomputing the labels", baseline)
    assert_same_labels(lake, directory / "long-duckdb")


def measure_scale(directory, row_count):
    usual = time_first_run(directory, "usual", row_count)
    for name, *shape in (("skewed", row_count, row_count // 5), ("tenfold", 10 * row_count)):
        timing = time_first_run(directory, name, *shape)
        print(f"{name}: {timing}; {timing.seconds / usual.seconds:.2f} times the usual log")


PARTS = {
    "small": measure_small,
    "release": measure_night,
    **{name: partial(measure_baseline, name) for name in BASELINES},
    "relatedness": measure_relatedness,
    "insights": measure_insights,
    "nightly": measure_nightly,
    "scale": measure_scale,
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--rows", "row_count", default=5_000_000, show_default=True)
def main(parts, row_count):
    with tempfile.TemporaryDirectory() as directory:
        time_first_run(Path(directory), "warm-up", 1000)  # it downloads the JARs and the model
        for name in parts or PARTS:
            PARTS[name](Path(directory), row_count)


if __name__ == "__main__":
    main()
