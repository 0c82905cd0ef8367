import pyarrow as pa
import pytest

from etl.ingest.planning import plan_inputs
from etl.jobs.label.edits import StoredRowEdit
from etl.jobs.label.unterminated_rows import track_unterminated_rows
from etl.schemas import EVENTS, REJECTS
from etl.settings import InputSettings
from tests.support.ingest import format_json_lines

RECORD = {"query": "café", "user_id": "1299", "ts": 1773392400}
FILES = {
    "user last": ("ts,query,user_id\r\n" + "1773392400,café,1299\r\n" * 100, "utf-8"),
    "time last": ("user_id,query,ts\n" + "1299,café,1773392400\n" * 2, "cp1252"),
    "json": (format_json_lines([RECORD] * 2), "utf-8"),
}


def plan_splits(path, content, encoding="utf-8"):
    path.write_bytes(content)
    return plan_inputs([str(path)], (), (), InputSettings(encoding=encoding), "UTC", (), 999).splits


@pytest.mark.parametrize(("text", "encoding"), FILES.values(), ids=FILES)
@pytest.mark.parametrize("cut_bytes", [4, 9, 15])
def test_only_the_cut_row_is_dropped_once_the_file_grows(tmp_path, text, encoding, cut_bytes):
    content = text.encode(encoding)
    splits = plan_splits(tmp_path / "open", content[:-cut_bytes], encoding)
    _, noted = track_unterminated_rows(splits, ())
    assert len(noted) == 1
    assert track_unterminated_rows(splits, noted) == ([], noted)

    complete = plan_splits(tmp_path / "complete", content, encoding)
    assert track_unterminated_rows(complete, noted) == ([*noted], ())
    edit, batches = StoredRowEdit(None, (), (), noted), [b for s in splits for b in s.read()]
    ((_, rows),) = edit.edit_rows(EVENTS, pa.concat_tables(b.rows for b in batches))
    ((_, rejects),) = edit.edit_rows(REJECTS, pa.concat_tables(b.rejects for b in batches))
    assert rows["user_id"].to_pylist() == ["1299"] * (text.count("1299") - 1)
    assert not len(rejects)


def test_another_file_with_the_same_start_drops_no_row(tmp_path):
    start = b"ts,query,user_id\n" + b"1773392400,ink,1\n" * 100
    _, noted = track_unterminated_rows(plan_splits(tmp_path / "a", start + b"1773392400,a,2"), ())
    other = plan_splits(tmp_path / "b", start + b"1773392400,b,2\n")
    assert track_unterminated_rows(other, noted) == ([], noted)


def test_lines_appended_after_planning_are_not_read(tmp_path):
    content = b"ts,query,user_id\n1773392400,ink,12"
    (split,) = plan_splits(tmp_path / "log", content)
    (tmp_path / "log").write_bytes(content + b"99\n1773392400,ink,34")
    assert [user.as_py() for batch in split.read() for user in batch.rows["user_id"]] == ["1299"]
