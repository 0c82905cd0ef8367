import shutil

import pyarrow as pa
import pytest
from click.testing import CliRunner
from deltalake import write_deltalake

from etl.tables import lock
from etl.tables.lake import Lake
from etl.tables.transaction import begin_transaction
from safro.errors import InputError, LakeStateError, LockError
from safro.lake import storage
from safro_cli.failures import classify_failure
from safro_cli.main import main
from tests.support.small_lake import commit_user, publish_user, read_tree, read_users

SPARK_FILE = "part-00000-300134f9-218e-40b1-840e-2fe41d17b63a-c000.snappy.parquet"


def write_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("someone else's")


@pytest.mark.parametrize(
    "name",
    [
        f"events/{SPARK_FILE}",
        "labels/day=2026-03-01/a.csv",
        "history",
        "models/a.pt",
        "report.html",
    ],
)
def test_begin_transaction_refuses_a_directory_with_foreign_files_under_a_reserved_name(
    tmp_path, name
):
    write_file(tmp_path / name)
    before = read_tree(tmp_path)
    with pytest.raises(LakeStateError):
        publish_user(tmp_path, "ann")
    assert read_tree(tmp_path) == before


def test_begin_transaction_refuses_a_foreign_delta_table_in_an_existing_lake(tmp_path):
    publish_user(tmp_path, "ann")
    write_deltalake(tmp_path / "feedback", pa.table({"click": [1]}))
    with pytest.raises(LakeStateError):
        publish_user(tmp_path, "bob")


def test_begin_transaction_accepts_files_under_other_names(tmp_path):
    write_file(tmp_path / "logs" / "day.csv")
    assert read_users(publish_user(tmp_path, "ann")) == ["ann"]


def test_check_inputs_refuses_an_input_inside_a_table(tmp_path):
    Lake(tmp_path).check_inputs([str(tmp_path / "events.csv"), str(tmp_path / "events_raw/a")])
    with pytest.raises(LakeStateError):
        Lake(tmp_path).check_inputs([str(tmp_path / "events")])


@pytest.mark.parametrize("command", [["label", "log.csv"], ["vacuum"], ["status"]])
@pytest.mark.parametrize("deleted", ["manifest.json", "manifest*.json"])
def test_missing_manifest_exits_2_and_changes_nothing(tmp_path, command, deleted):
    publish_user(tmp_path, "ann")
    for path in tmp_path.glob(deleted):
        path.unlink()
    before = read_tree(tmp_path)
    result = CliRunner().invoke(main, [*command, "--lake", str(tmp_path)])
    assert (result.exit_code, "manifest.json" in result.stderr) == (2, True)
    assert read_tree(tmp_path) == before


def test_copying_the_backup_recovers_a_missing_manifest(tmp_path):
    publish_user(tmp_path, "ann")
    publish_user(tmp_path, "bob", append=True)
    (tmp_path / "manifest.json").unlink()
    shutil.copy(tmp_path / "manifest.backup.json", tmp_path / "manifest.json")
    assert read_users(publish_user(tmp_path, "cat", append=True)) == ["ann", "bob", "cat"]


def test_first_run_that_crashed_after_its_commits_can_be_repeated(tmp_path):
    lake = Lake(tmp_path)
    commit_user(lake, "unpublished")
    write_file(tmp_path / "quality" / "label.json")
    assert read_users(publish_user(tmp_path, "ann", append=True)) == ["ann"]


def test_next_writer_finishes_an_interrupted_forget(tmp_path):
    lake = publish_user(tmp_path, "forgotten-user")
    commit_user(lake, "bob").with_changes(forget_pending=True).write(lake.location)
    assert any(b"forgotten-user" in content for content in read_tree(tmp_path).values())
    with begin_transaction(lake):
        assert not lake.read_manifest().forget_pending
    assert not any(b"forgotten-user" in content for content in read_tree(tmp_path).values())


def test_lock_timeout_exits_1(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LOCK_TIMEOUT_S", 0)
    lake = publish_user(tmp_path, "ann")
    with begin_transaction(lake), pytest.raises(LockError) as raised, begin_transaction(lake):
        pass
    assert classify_failure(raised.value).exit_code == 1


@pytest.mark.parametrize(
    "uri", ["abfss://b/lake", "hdfs://host/lake", "https://host/a.csv", "s3://"]
)
def test_resolve_location_refuses_an_unusable_uri(uri):
    with pytest.raises(InputError):
        storage.resolve_location(uri)


def test_resolve_location_normalises_usable_uris():
    assert storage.resolve_location("S3A://bucket/lake/") == "s3://bucket/lake"
    assert storage.resolve_location("file:///data/lake/") == "/data/lake"
