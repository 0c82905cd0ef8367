"""Every other command and format, against labelling the same rows from Parquet.

python -m benchmarks.commands [queries|candidates]... [--rows N]...
"""

import tempfile
from contextlib import chdir
from datetime import timedelta
from pathlib import Path

import click
import duckdb

from benchmarks.labelling.synthetic import DAYS, FIRST_DAY, write_log
from benchmarks.labelling.totals import assert_same_labels
from benchmarks.timing import time_python, time_safro
from safro_cli.commands.airflow import DAGS_DIRECTORY
from safro_cli.simulator.log import START
from safro_cli.standalone import create_airflow_environment

_SIMULATED_DAYS, _CANDIDATES_PER_USER = 10, 340  # over those days


def measure_queries(directory, row_count):
    log, lake = write_log(directory / "log", row_count, DAYS, seed=3), directory / "lake"
    export_arms(directory / "arms.csv", log)
    [first] = duckdb.sql(f"FROM '{log}/{FIRST_DAY}.parquet' LIMIT 1").fetchall()
    (directory / "ids").write_text(first[0])
    start = FIRST_DAY + timedelta(days=7)
    commands = {
        f"label {file_format}": (
            "label",
            _export_query(directory / f"log.{file_format}", f"FROM '{log}/*.parquet'"),
            "--lake",
            file_format,
        )
        for file_format in ("csv", "jsonl")
    }
    for file_format in ("csv", "jsonl", "parquet"):
        commands[f"export {file_format}"] = (
            "export",
            "labels",
            "--format",
            file_format,
            "--lake",
            lake,
        )
    commands |= {
        "check": ("check", "--lake", lake),
        "study": ("study", "--lake", lake),
        "experiment": ("experiment", "arms.csv", "--start", start, "--lake", lake),
        "report": ("report", "--lake", lake),
        "forget": ("forget", "--users", "ids", "--lake", lake),
    }
    _time_commands(_time_parquet_label(log, lake), commands)
    assert_same_labels(directory / "csv", directory / "jsonl")


def measure_candidates(directory, row_count):
    """`row_count` counts candidates, twenty to a search."""
    users = max(row_count // _CANDIDATES_PER_USER, 100)
    time_safro("simulate", "log", "--users", users, "--days", _SIMULATED_DAYS)
    flat = "(SELECT * EXCLUDE results, unnest(results, recursive := true) FROM 'log/*.parquet')"
    feedback = "click, long_play, watch_time"
    _export_query("log.jsonl", "FROM 'log/*.parquet'")
    _export_query("flat.parquet", f"FROM {flat}")
    _export_query("shown.parquet", f"SELECT * EXCLUDE ({feedback}) FROM {flat}")
    _export_query(
        "clicks.parquet", f"SELECT search_id, item_id, ts, {feedback} FROM {flat} WHERE click > 0"
    )
    inputs = {
        "nested JSON Lines": ("log.jsonl",),
        "flat": ("flat.parquet",),
        "flat with a feedback table": ("shown.parquet", "--feedback", "clicks.parquet"),
    }
    nested = _time_parquet_label("log", "lake")
    _time_commands(
        nested, {f"label {n}": ("label", *paths, "--lake", n) for n, paths in inputs.items()}
    )
    for name in inputs:
        assert_same_labels(directory / "lake", directory / name)

    commands = {
        "train": ("train", "--no-promote", "--lake", "lake"),
        "evaluate": ("evaluate", "--weights", "0.1,0.3,0.1,0.5", "--lake", "lake"),
        "promote": ("promote", "latest", "--canary", "--lake", "lake"),
        "bundle": ("bundle", "bundle", "--lake", "lake"),
    }
    _time_commands(nested, commands)

    start = START + timedelta(days=_SIMULATED_DAYS)
    days = ("--days", _SIMULATED_DAYS, "--start", start, "--seed", 1)
    time_safro("simulate", "served", "--users", users, *days, "--serve", "lake")
    time_safro("label", "served", "--lake", "lake")
    names = ("rollout", "models", "report", "vacuum")
    _time_commands(nested, {name: (name, "--lake", "lake") for name in names})

    airflow = create_airflow_environment(directory / "airflow", 8080, DAGS_DIRECTORY) | {
        "SAFRO_LAKE": str(directory / "nightly"),
        "SAFRO_LOG": str(directory / "log" / "{day}.parquet"),
        "SAFRO_LATE_DAYS": str(_SIMULATED_DAYS - 1),
    }
    time_python("-m", "airflow", "db", "migrate", environment=airflow)
    night = f"{start}T03:00:00+00:00"
    dag = time_python("-m", "airflow", "dags", "test", "safro_nightly", night, environment=airflow)
    _print_timing("the nightly DAG, from no lake", dag, nested)


def export_arms(path, log):
    """Split the users of the Parquet files in `log` into two arms, and return `path`."""
    arm = "if(hash(user_id) % 2 = 0, 'control', 'treatment') AS arm"
    return _export_query(path, f"SELECT DISTINCT user_id, {arm} FROM '{log}/*.parquet'")


def _export_query(path, query):
    duckdb.execute(f"SET TimeZone = 'UTC'; COPY ({query}) TO '{path}'")
    return path


def _time_parquet_label(log, lake):
    timing = time_safro("label", log, "--lake", lake)
    _print_timing("label Parquet", timing, timing)
    return timing


def _time_commands(parquet, commands):
    for name, command in commands.items():
        _print_timing(name, time_safro(*command), parquet)


def _print_timing(name, timing, parquet):
    ratio = timing.seconds / parquet.seconds
    print(f"  {name}: {ratio:.2f} times, {timing}", flush=True)


PARTS = {"queries": measure_queries, "candidates": measure_candidates}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--rows", "row_counts", multiple=True, default=(30_000, 2_000_000), show_default=True)
def main(parts, row_counts):
    for count in row_counts:
        for name in parts or PARTS:
            print(f"{name}, {count:,} rows")
            with tempfile.TemporaryDirectory() as directory, chdir(directory):
                PARTS[name](Path(directory), count)


if __name__ == "__main__":
    main()
