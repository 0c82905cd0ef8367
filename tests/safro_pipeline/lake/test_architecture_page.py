"""The example jobs of docs/architecture.md, run as written."""

import pytest

from etl.tables.snapshot import LakeSnapshot
from safro.lake.manifest import Manifest
from tests.support.manual import read_code_blocks


@pytest.mark.parametrize("index", [0, 1], ids=["dataframe", "kernel"])
def test_example_job_counts_the_searches_of_each_day(spark, first_lake, index):
    names, manifest = {}, Manifest.read(str(first_lake))
    exec(read_code_blocks("architecture.md", "python", "Change the code")[index], names)
    counts = names["count_searches"](spark, LakeSnapshot(str(first_lake), manifest.tables))
    assert counts == {day: stats.searches for day, stats in manifest.days.items()}
