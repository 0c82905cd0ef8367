"""Checking that two implementations give the same labels."""

import math

import duckdb

from safro.lake.delta_files import list_data_files
from safro.lake.manifest import Manifest

_SUMS = (
    "count(*), sum(retained::INT), sum(gap_s), sum(baseline_s), sum(reformulated::INT), "
    "sum(satisfaction)"
)


def assert_same_labels(first, second):
    """Compare sums over the labels in two lakes, or in a baseline's output directory."""
    pairs = list(zip(_sum_labels(first), _sum_labels(second), strict=True))
    assert all(math.isclose(a, b, rel_tol=1e-7) for a, b in pairs), pairs


def _sum_labels(directory):
    table = directory / "labels"
    if manifest := Manifest.find(str(directory)):
        files = [file.location for file in list_data_files(str(table), manifest.tables["labels"])]
    else:
        files = [str(file) for file in table.rglob("*.parquet") if "_delta_log" not in file.parts]
    return duckdb.read_parquet(files).aggregate(_SUMS).fetchall()[0]
