"""A format 1 lake is read as it is, and migrated by the first command that writes."""

import json
from datetime import date

from deltalake import DeltaTable

from etl.schemas import EVENTS
from safro import Histories, Ranker
from safro.lake.manifest import Manifest
from tests.support.logs import assert_labels_have_next_query_and_context, read_table

LABEL_COLUMNS = ("search_id", "user_id", "ts", "query", "gap_s", "retained", "final")


def read_simulated_labels(lake):
    labels = (row for row in read_table(lake, "labels") if row["user_id"].startswith("u"))
    return [[row[name] for name in LABEL_COLUMNS] for row in labels]


def test_reading_commands_leave_the_lake_in_format_1(cli_without_spark, format_1):
    lake = format_1 / "lake"
    manifest_bytes = (lake / "manifest.json").read_bytes()
    status = json.loads(cli_without_spark("status", "--json", "--lake", lake).stdout)
    assert (status["format_version"], status["promoted"]) == (1, "first")
    assert len(read_table(lake, "labels")) == status["searches"]
    assert len(read_table(lake, "events")) == status["events"]
    assert (lake / "manifest.json").read_bytes() == manifest_bytes


def test_migrated_lake_is_whole_and_takes_another_night(cli, format_1):
    lake, inputs = format_1 / "lake", format_1 / "inputs"
    old_manifest, old_labels = (lake / "manifest.json").read_bytes(), read_simulated_labels(lake)
    assert cli("label", "--lake", lake).code == 0
    (lake / "manifest.json").write_bytes(old_manifest)  # as after a crash before the manifest
    assert read_simulated_labels(lake) == old_labels

    result = cli(
        *("label", inputs / "log", inputs / "queries.csv", "--lake", lake),
        *("--feedback", inputs / "feedback.csv", "--activity", inputs / "activity.csv"),
    )
    assert result.code == 0, result.stderr
    manifest = Manifest.read(str(lake))
    assert (manifest.format_version, manifest.through) == (3, date(2025, 3, 10))
    assert [account.kept for account in manifest.ingest.values()] == [0, 0, 0]
    assert manifest.settings["labels"]["min_cosine"] == 0.25
    assert manifest.weight_counts[0][0] == (0.4, 0.2, 0.2, 0.2)
    assert read_simulated_labels(lake) == old_labels
    assert_labels_have_next_query_and_context(lake)
    labels = [row for row in read_table(lake, "labels") if not row["user_id"].startswith("u")]
    assert sorted((row["user_id"], row["retained"]) for row in labels) == [
        ("101", False),
        ("101", True),
        ("303", True),
        ("404", False),
        ("505", False),
    ]
    assert sorted(row["reason"] for row in read_table(lake, "rejects")) == [
        "empty_query",
        "no_user",
    ]
    assert [f.name for f in DeltaTable(lake / "events").schema().fields] == list(EVENTS.columns)

    assert cli("label", inputs / "next", "--lake", lake, "--through", "2025-03-11").code == 0
    assert Manifest.read(str(lake)).days[date(2025, 3, 11)].searches > 200
    assert "u0000007" not in {row["user_id"] for row in read_table(lake, "events")}
    assert Histories.load(lake)
    for decision in json.loads((format_1 / "decisions.json").read_text())[:3]:
        assert Ranker.load(lake).rank(**decision["request"]).order.tolist() == decision["order"]
