"""Validation through the commands: `label` before it publishes, and `check` afterwards."""

import json

import pytest
from deltalake import DeltaTable

from expectations.results import read_validation
from safro.lake.manifest import Manifest
from tests.support.logs import get_day, get_time, read_table, write_csv

pytestmark = [pytest.mark.slow, pytest.mark.ci]

CONFIG = """
[quality]
window_days = 2
suites.labels = "labels.json"

[[quality.expectations]]
table = "labels"
type = "expect_column_mean_to_be_between"
kwargs = { column = "satisfaction", min_value = 0.01, max_value = 0.99 }
"""
ROW_COUNT = {
    "type": "expect_table_row_count_to_be_between",
    "kwargs": {"max_value": 0},
    "severity": "warning",
}


def read_custom_values(lake, stage):
    results = read_validation(str(lake), stage).results
    return {result.name: result.observed for result in results if "custom" in result.name}


def test_label_and_the_nightly_check_show_custom_expectations_one_window(cli, lake, tmp_path):
    (tmp_path / "labels.json").write_text(json.dumps({"expectations": [ROW_COUNT]}))
    (tmp_path / "safro.toml").write_text(CONFIG)
    options = (
        "--lake",
        lake,
        "--config",
        tmp_path / "safro.toml",
        "--set=quality.min_history_days=9",
    )
    log = write_csv(tmp_path / "log.csv", [("u", get_time(4), "pear"), ("u", get_time(5), "pear")])
    for command in (("label", log, "--through", get_day(5)), ("check", "--days", 1)):
        result = cli(*command, *options)
        assert (result.code, "Warning: labels.custom_2" in result.stderr) == (0, True), (
            result.stderr
        )

    window = [label for label in read_table(lake, "labels") if label["day"] >= get_day(3)]
    known = [label["satisfaction"] for label in window if label["satisfaction"] is not None]
    expected = pytest.approx({"custom_1": sum(known) / len(known), "custom_2": len(window)})
    assert read_custom_values(lake, "label") == expected
    assert read_custom_values(lake, "check") == expected


def test_check_reads_the_published_version_and_finds_a_damaged_row(cli, lake):
    DeltaTable(lake / "labels").update({"baseline_s": "-1"}, predicate=f"day = '{get_day(0)}'")
    manifest = Manifest.read(str(lake))
    cli("check", "--lake", lake)
    assert all(
        r.success for r in read_validation(str(lake), "check").results if r.table == "labels"
    )

    versions = manifest.tables | {"labels": manifest.tables["labels"] + 1}
    manifest.with_changes(tables=versions).write(str(lake))
    result = cli("check", "--lake", lake)
    row_count = manifest.days[get_day(0)].searches
    assert result.code == 3
    assert f"to_be_between on baseline_s): unexpected in {row_count} of" in result.stderr
