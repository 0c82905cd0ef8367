from datetime import UTC, date, datetime

import pyarrow as pa
import pytest
from deltalake import DeltaTable

from etl.schemas import EVENTS, FEEDBACK
from etl.tables.data_files import DataFileWriter, read_data_files
from etl.tables.lake import Lake
from etl.tables.snapshot import LakeSnapshot, TableChange
from safro.lake.layout import DATA_FILE_NAME
from tests.support.small_lake import commit_changes


def create_feedback(user_id, day):
    row = {"user_id": user_id, "day": day, "feedback": [("click", 1.0)]}
    row["ts"] = day and datetime(day.year, day.month, day.day, tzinfo=UTC)
    return pa.Table.from_pylist([row], FEEDBACK.arrow_schema)


def read_users(lake, versions):
    files = LakeSnapshot(lake, versions).list_files(FEEDBACK)
    return sorted(read_data_files(FEEDBACK, files, ["user_id"])["user_id"].to_pylist())


@pytest.fixture
def writer(tmp_path):
    return DataFileWriter(str(tmp_path / "a lake"))


def test_committed_rows_round_trip_with_no_id_in_the_log(writer, tmp_path):
    rows = pa.concat_tables(
        [create_feedback("secret", date(2026, 3, 1)), create_feedback("undated", None)]
    )
    files = writer.write_rows(FEEDBACK, rows)
    changes = [TableChange(FEEDBACK, files), TableChange(EVENTS)]
    versions = commit_changes(Lake(writer.lake), changes).tables
    assert versions == {"events": 0, "feedback": 0}
    assert LakeSnapshot(writer.lake, versions).list_files(FEEDBACK) == files
    assert read_data_files(FEEDBACK, files) == rows
    assert all(DATA_FILE_NAME.fullmatch(path.name) for path in tmp_path.rglob("*.parquet"))
    assert not any("secret" in path.read_text() for path in tmp_path.rglob("*.json"))


def test_commit_reverts_unpublished_commits(writer):
    first, lost, second = (
        writer.write_rows(FEEDBACK, create_feedback(user_id, date(2026, 3, 1)))
        for user_id in ("first", "lost", "second")
    )
    published = commit_changes(lake := Lake(writer.lake), [TableChange(FEEDBACK, first)]).tables
    commit_changes(lake, [TableChange(FEEDBACK, lost, first)], publish=False)
    assert read_users(writer.lake, published) == ["first"]
    versions = commit_changes(lake, [TableChange(FEEDBACK, second)]).tables
    assert read_users(writer.lake, versions) == ["first", "second"]
    assert DeltaTable(f"{writer.lake}/feedback").version() == versions["feedback"] == 3


def test_delete_staged_files_spares_other_writers(writer, tmp_path):
    writer.write_rows(FEEDBACK, create_feedback("deleted", None))
    (kept,) = DataFileWriter(writer.lake).write_rows(FEEDBACK, create_feedback("kept", None))
    writer.delete_staged_files()
    assert [str(path) for path in tmp_path.rglob("*.parquet")] == [kept.location]
