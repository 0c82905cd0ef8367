"""Suites as Great Expectations JSON: reading a user's, and exporting the built-in ones."""

import json

import great_expectations as gx
import great_expectations.expectations as gxe
import pytest

from etl.schemas import ALL_TABLES
from expectations.custom import build_custom_expectations
from safro_pipeline.settings import read_config, validate_settings

MEAN = gxe.ExpectColumnMeanToBeBetween(column="satisfaction", min_value=0.1, severity="warning")


def read_custom_expectations(directory, suite, table="labels", encoding="utf-8"):
    (directory / "suite.json").write_text(json.dumps(suite), encoding)
    (directory / "safro.toml").write_text(f"[quality.suites]\n{table} = 'suite.json'")
    overrides = read_config(str(directory / "safro.toml"))
    (directory / "suite.json").unlink()  # the settings hold its content
    return build_custom_expectations(validate_settings(overrides).quality).get(table, {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_suite_saved_by_great_expectations_is_read(tmp_path, encoding):
    maximum = gxe.ExpectColumnMaxToBeBetween(
        column="gap_s", max_value={"$PARAMETER": "max_gap_s"}, meta={"name": "short_gaps"}
    )
    suite = gx.ExpectationSuite("team", [MEAN.copy(), maximum], suite_parameters={"max_gap_s": 60})
    saved = suite.to_json_dict()
    assert read_custom_expectations(tmp_path, saved, encoding=encoding) == {
        "custom_1": MEAN,
        "short_gaps": gxe.ExpectColumnMaxToBeBetween(column="gap_s", max_value=60),
    }


@pytest.mark.parametrize("table", [table.name for table in ALL_TABLES[:-1]])
def test_exported_suite_loads_and_adds_no_custom_expectation(cli_without_spark, tmp_path, table):
    exported = json.loads(cli_without_spark("suite", table, "--json", "--lake", tmp_path).stdout)
    entry_count = len(exported["expectations"])
    suite = gx.ExpectationSuite(**exported)
    assert len(suite.expectations) == entry_count > 3
    assert read_custom_expectations(tmp_path, suite.to_json_dict(), table) == {}


def test_added_and_edited_expectations_of_an_exported_suite_are_custom(cli_without_spark, tmp_path):
    suite = json.loads(cli_without_spark("suite", "labels", "--json", "--lake", tmp_path).stdout)
    suite["expectations"][0]["kwargs"]["min_value"] = 1000
    suite["expectations"].append(MEAN.configuration.to_json_dict())
    assert list(read_custom_expectations(tmp_path, suite)) == ["row_count", "custom_2"]


def test_suite_command_lists_built_in_and_custom_expectations(cli_without_spark, tmp_path):
    path = tmp_path / "suite.json"
    path.write_text(json.dumps({"expectations": [MEAN.configuration.to_json_dict()]}))
    arguments = ("--lake", tmp_path / "lake", "--set", f"quality.suites.labels={path}")
    lines = cli_without_spark("suite", *arguments).stdout.splitlines()
    assert {line.partition(".")[0] for line in lines} == {table.name for table in ALL_TABLES}
    assert 'events.ts_is_present: expect_column_values_to_not_be_null {"column": "ts"}' in lines
    assert any(line.startswith("labels.custom_1: expect_column_mean_to_be_") for line in lines)
    assert cli_without_spark("suite", "--json", *arguments).code == 2


def format_suite(kind="expect_column_values_to_not_be_null", copies=1, **kwargs):
    entry = {"type": kind, "kwargs": {"column": "day"} | kwargs, "meta": {"name": "mine"}}
    return json.dumps({"expectations": [entry] * copies})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "there is no file"),
        ("{", "as JSON"),
        ("[]", "another structure"),
        ('{"expectations": [{"expectation_type": "expect_column_to_exist"}]}', "lacks 'type'"),
        (format_suite("expect_miracles"), "expect_miracles"),
        (format_suite(column="satisfation"), "satisfation"),
        (format_suite(row_condition={"type": "nullity", "column": {"name": "dai"}}), "dai"),
        (format_suite(mostly=2), "mostly"),
        (format_suite(mostly={"$PARAMETER": "share"}), "lacks 'share'"),
        (format_suite(copies=2), "are named 'mine'"),
    ],
)
def test_invalid_suite_exits_2_with_the_cause(cli_without_spark, tmp_path, content, cause):
    path = tmp_path / "suite.json"
    if content:
        path.write_text(content)
    result = cli_without_spark(
        "suite", "--lake", tmp_path, "--set", f"quality.suites.labels={path}"
    )
    assert (result.code, cause in result.stderr) == (2, True)
