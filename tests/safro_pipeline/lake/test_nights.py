"""`safro label` on an existing lake: the procedures of the runbook."""

import json

import pytest
from deltalake import write_deltalake

from etl.settings import LabelSettings
from safro.lake.manifest import Manifest
from tests.support.logs import (
    assert_labels_equal,
    get_day,
    get_time,
    read_table,
    to_table,
    write_csv,
    write_parquet,
)
from tests.support.reference import compute_reference_labels


def assert_lake_matches_reference(lake, rows, through, timezone="UTC", **constants):
    rows = [row for row in rows if row[2].strip()]
    expected = compute_reference_labels(rows, through, LabelSettings(**constants), timezone)
    assert_labels_equal(read_table(lake, "labels"), expected)


def read_state(lake):
    return Manifest.read(str(lake)), sorted(lake.rglob("*.parquet")), sorted(lake.rglob("*.arrow"))


def test_accounting_covers_every_row(first_lake, first_rows):
    manifest = Manifest.read(str(first_lake))
    account = manifest.ingest["log"]
    assert (account.read, account.rejected) == (len(first_rows) + 1, {"empty_query": 1})
    assert account.kept == len(set(first_rows)) - 1 == sum(account.outcomes.values())
    assert account.outcomes["search"] == len(read_table(first_lake, "labels"))
    results = json.loads((first_lake / "quality" / "label.json").read_text())["results"]
    assert {"log_rows_add_up", "labelled_events_add_up"} <= {result["name"] for result in results}


def test_file_fed_again_changes_no_table(cli, lake, first_lake):
    before, files, _ = read_state(lake)
    result = cli("label", first_lake.parent / "log.csv", "--lake", lake, "--through", get_day(1))
    after = Manifest.read(str(lake))
    assert (result.code, after.ingest["log"].kept, read_state(lake)[1]) == (0, 0, files)
    assert after.with_changes(ingest=before.ingest) == before


def test_row_cut_short_is_replaced_when_its_file_is_fed_complete(cli, lake, tmp_path):
    def feed_log(name, last_user_id):
        time = get_time(3).isoformat()
        (tmp_path / name).write_text(
            f"ts,query,user_id\n{time},ink,1234\n{time},pen,{last_user_id}"
        )
        assert cli("label", tmp_path / name, "--lake", lake).code == 0
        return [
            [row["user_id"] for row in read_table(lake, table) if row["query"] == "pen"]
            for table in ("events", "labels")
        ]

    assert feed_log("open.csv", "12") == [["12"], ["12"]]
    assert feed_log("rotated.csv", "1299\n") == [["1299"], ["1299"]]
    assert not Manifest.read(str(lake)).unterminated_rows


def test_label_restates_late_rows_and_replaced_and_removed_days(cli, lake, first_rows, tmp_path):
    new_rows = [
        ("night owl", get_time(5, 20), "red shoes sale"),
        ("=formulas", get_time(1, 5), "late"),
        ("001", get_time(2, 9), "corrected"),
    ]
    log = write_parquet(tmp_path / "night.parquet", [*new_rows, ("001", get_time(6), "next day")])
    before = Manifest.read(str(lake))
    assert cli("label", log, "--lake", lake, "--replace-day", get_day(2)).code == 0
    assert cli("label", "--lake", lake, "--replace-day", get_day(3)).code == 0
    kept_rows = [row for row in first_rows if row[1].date() not in (get_day(2), get_day(3))]
    assert_lake_matches_reference(lake, kept_rows + new_rows, get_day(5))
    assert not read_table(lake, "rejects")
    after = Manifest.read(str(lake))
    assert [
        after.get_day_revision("events", day) - before.get_day_revision("events", day)
        for day in map(get_day, range(7))
    ] == [0, 1, 1, 1, 0, 1, 1]


@pytest.mark.parametrize("rows", [[], [("u", get_time(3), "another day")]])
def test_replace_day_refuses_a_file_with_no_rows_for_that_day(cli, lake, tmp_path, rows):
    before, log = read_state(lake), write_csv(tmp_path / "log.csv", rows)
    assert cli("label", log, "--lake", lake, "--replace-day", get_day(2)).code == 2
    assert read_state(lake) == before


def test_future_row_is_not_labelled_and_only_restate_lowers_through(
    cli, lake, first_rows, tmp_path
):
    log = write_csv(tmp_path / "log.csv", [("fast clock", get_time(60), "torch")])
    assert cli("label", log, "--lake", lake).code == 0
    manifest = Manifest.read(str(lake))
    assert (manifest.through, manifest.ingest["log"].outcomes["waiting"]) == (get_day(4), 1)

    assert cli("label", "--lake", lake, "--restate", "--through", get_day(2)).code == 0
    assert_lake_matches_reference(lake, first_rows, get_day(2))
    for table in ("searches", "user_days"):
        assert max(row["day"] for row in read_table(lake, table)) == get_day(2)


def test_activity_that_arrives_later_counts_as_a_return(cli, lake, first_rows, tmp_path):
    visit = ("=formulas", get_time(2, 5))
    activity = write_csv(tmp_path / "orders.csv", [visit], ("user_id", "ts"))
    assert cli("label", "--activity", activity, "--lake", lake).code == 0
    labels = [row for row in read_table(lake, "labels") if row["user_id"] == visit[0]]
    assert {label["retained"] for label in labels} == {True}


def test_delta_input_and_an_empty_file_are_accounted_for(cli, lake, first_rows, tmp_path):
    new_row = ("u", get_time(4, 10), "from delta")
    write_deltalake(tmp_path / "table", to_table([new_row, first_rows[0]]))
    assert cli("label", tmp_path / "table", "--lake", lake).code == 0
    account = Manifest.read(str(lake)).ingest["log"]
    assert (account.read, account.kept, account.duplicate) == (2, 1, 1)
    assert_lake_matches_reference(lake, [*first_rows, new_row], get_day(4))

    assert cli("label", write_csv(tmp_path / "empty.csv", []), "--lake", lake).code == 0
    assert Manifest.read(str(lake)).ingest["log"].read == 0


def test_changed_settings_need_restate_and_are_then_stored(cli, lake, first_rows):
    changed = ["--set=timezone=Asia/Shanghai", f'--set=labels.bad_days=["{get_day(4)}"]']
    assert cli("label", "--lake", lake, *changed).code == 2
    assert cli("label", "--lake", lake, *changed, "--restate").code == 0
    assert_lake_matches_reference(
        lake, first_rows, get_day(4), "Asia/Shanghai", bad_days=[get_day(4)]
    )

    assert cli("check", "--lake", lake).code == 3
    results = json.loads((lake / "quality" / "check.json").read_text())["results"]
    assert [result["name"] for result in results if not result["success"]] == ["is_not_thin"]
    pages = "".join(page.read_text() for page in (lake / "quality" / "docs").iterdir())
    assert "reformulated_means_0" in pages
    assert "red shoes" not in pages


def test_failed_expectation_publishes_nothing(cli, lake, tmp_path):
    config = tmp_path / "safro.toml"
    config.write_text(
        "[[quality.expectations]]\ntable = 'labels'\n"
        "type = 'expect_column_values_to_not_match_regex'\n"
        "kwargs = { column = 'query', regex = '^priv' }"
    )
    before = read_state(lake)
    log = write_csv(tmp_path / "log.csv", [("u", get_time(4), "private words")])
    result = cli("label", log, "--lake", lake, "--config", config)
    assert (result.code, "expect_column_values_to_not_match_regex" in result.stderr) == (3, True)
    assert read_state(lake) == before
    assert "private words" not in result.stderr + (lake / "quality" / "label.json").read_text()


def test_commits_without_a_manifest_are_invisible_and_then_reverted(
    cli, lake, first_rows, tmp_path
):
    manifest, labels = (lake / "manifest.json").read_bytes(), read_table(lake, "labels")
    lost, kept = ("u", get_time(4, 10), "never published"), ("u", get_time(4, 20), "published")
    cli("label", write_parquet(tmp_path / "lost.parquet", [lost, kept]), "--lake", lake)
    (lake / "manifest.json").write_bytes(manifest)
    assert read_table(lake, "labels") == labels
    assert cli("label", write_parquet(tmp_path / "kept.parquet", [kept]), "--lake", lake).code == 0
    assert_lake_matches_reference(lake, [*first_rows, kept], get_day(4))
    assert lost[2] not in [event["query"] for event in read_table(lake, "events")]

    labels, file_count = read_table(lake, "labels"), len(list(lake.rglob("*.parquet")))
    assert cli("vacuum", "--lake", lake, "--keep-days", 0).code == 0
    assert read_table(lake, "labels") == labels
    assert len(list(lake.rglob("*.parquet"))) < file_count
    assert len(list(lake.glob("events/day=*/*.parquet"))) == 5
