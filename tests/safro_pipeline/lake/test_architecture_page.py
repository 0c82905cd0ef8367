"""The example jobs of docs/architecture.md, run as written."""

import re
from pathlib import Path

import pytest

from etl.tables.snapshot import LakeSnapshot
from safro.lake.manifest import Manifest

PAGE = Path(__file__).parents[3] / "docs" / "architecture.md"


@pytest.mark.parametrize("index", [0, 1], ids=["dataframe", "kernel"])
def test_example_job_counts_the_searches_of_each_day(spark, first_lake, index):
    names, manifest = {}, Manifest.read(str(first_lake))
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[index], names)
    counts = names["count_searches"](spark, LakeSnapshot(str(first_lake), manifest.tables))
    assert counts == {day: stats.searches for day, stats in manifest.days.items()}
