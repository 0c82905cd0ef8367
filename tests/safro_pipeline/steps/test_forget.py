import hashlib
import json

import pytest

from etl.tables import cleanup
from etl.tables.lake import Lake
from safro.errors import InputError
from safro_pipeline.steps.forget import read_user_ids
from tests.support.logs import read_table, write_csv
from tests.support.small_lake import find_files_with

LEXICAL = ("--set", "labels.related=lexical")


def format_event(user_id, day, search_id):
    event = {"user_id": user_id, "ts": f"2026-03-0{day}T10:00:00Z", "search_id": search_id}
    return json.dumps({**event, "query": "red shoes"})


def write_lines(path, *lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def test_read_user_ids_accepts_lists_as_people_save_them(tmp_path):
    (tmp_path / "ids").write_text('\ufeff101.0\r\n\r\n "a ""b""" \n101\nx\u2028y\n007')
    assert read_user_ids(str(tmp_path / "ids")) == ["007", "101", 'a "b"', "x\u2028y"]


@pytest.mark.parametrize("content", [b"", b'""\n', "ann".encode("utf-16"), b"a\0n\0n\0"])
def test_read_user_ids_refuses_an_empty_or_utf_16_file(tmp_path, content):
    (tmp_path / "ids").write_bytes(content)
    with pytest.raises(InputError):
        read_user_ids(str(tmp_path / "ids"))


def test_forget_removes_malformed_lines_and_is_finished_after_a_crash(cli, tmp_path, monkeypatch):
    lake, user_ids = tmp_path / "lake", ["auth0|abc123", "user:42"]
    events = [
        format_event(user_id, day, f"request-{day}" if day == 1 else f"{user_id}-{day}")
        for user_id in (*user_ids, "user:421")
        for day in (1, 2, 3)
    ]
    log = write_lines(tmp_path / "log.jsonl", *events, *(line[:-9] for line in events[::3]))
    clicks = [("request-1", "item", "2026-03-03T10:00:01Z", 1), ("user:42-2", "item", "", 1)]
    feedback = write_csv(tmp_path / "clicks.csv", clicks, ("search_id", "item_id", "ts", "click"))
    label = ("label", log, "--feedback", feedback, "--lake", lake, *LEXICAL)
    label += ("--set", "input.max_unreadable_share=1")
    assert cli(*label, "--through", "2026-03-01").code == 0

    with monkeypatch.context() as patch:
        patch.setattr(cleanup, "delete_unreferenced_files", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            cli("forget", "--users", write_lines(tmp_path / "ids", *user_ids), "--lake", lake)
    status = json.loads(cli("status", "--json", "--lake", lake).stdout)
    assert (status["forget_pending"], status["through"]) == (True, "2026-03-01")
    assert find_files_with(lake, "abc123")

    assert cli(*label).code == 0
    assert not Lake(lake).read_manifest().forget_pending
    assert not any(find_files_with(lake, text) for text in ("abc123", 'user:42"', "user:42-"))
    assert {row["user_id"] for row in read_table(lake, "events")} == {"user:421"}
    assert ["user:421" in row["content"] for row in read_table(lake, "rejects")] == [True]
    assert [row["search_id"] for row in read_table(lake, "feedback")] == ["request-1"]


def test_forget_removes_a_user_from_a_format_1_lake_with_a_model(cli, format_1):
    lake = format_1 / "lake"
    user_id = read_table(lake, "examples")[0]["user_id"]
    foreign_file = write_lines(lake / "events" / "notes.txt", "not SaFRO's")
    ids = write_lines(format_1 / "ids", user_id, "101", "never seen")

    result = cli("forget", "--users", ids, "--lake", lake)
    assert (result.code, result.stdout) == (0, "first was trained on them\n")
    assert foreign_file.exists()
    assert not find_files_with(lake, user_id)
    assert not find_files_with(lake, hashlib.sha256(b"user:u0000007").hexdigest())
    assert not {"101", "101.0"} & {row["user_id"] for row in read_table(lake, "events")}

    events = (format_event(user, 1, "new") for user in (user_id, 101.0, "202", "u0000007", "ann"))
    assert cli("label", write_lines(format_1 / "log.jsonl", *events), "--lake", lake).code == 0
    assert Lake(lake).read_manifest().ingest["log"].rejected == {"forgotten": 4}


def test_forget_can_remove_every_user(cli, tmp_path):
    lake, log = tmp_path / "lake", write_lines(tmp_path / "log.jsonl", format_event("ann", 1, "a"))
    assert cli("label", log, "--lake", lake, "--through", "2026-03-01", *LEXICAL).code == 0
    assert cli("forget", "--users", write_lines(tmp_path / "ids", "ann"), "--lake", lake).code == 0
    assert read_table(lake, "events") == read_table(lake, "labels") == []
