import csv
import hashlib
import io
import json
import pickle

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from etl.jobs.forget.denylist import Denylist
from etl.schemas import EVENTS, FORGOTTEN, REJECTS
from etl.tables.data_files import DataFileWriter
from etl.tables.lake import Lake
from etl.tables.snapshot import LakeSnapshot, TableChange
from safro.errors import CorruptFileError
from safro.identity import normalize_id
from safro.lake.manifest import Manifest
from tests.support.logs import START
from tests.support.small_lake import commit_changes

EMPTY = Denylist(b"k" * 32)


def create_rows(table, rows):
    return pa.Table.from_pylist(rows, table.arrow_schema)


def match_users(denylist, *user_ids):
    return denylist.match_users(pa.array(user_ids, pa.string())).tolist()


def match_lines(denylist, *lines, source="log"):
    rows = [{"source": source, "reason": "malformed", "content": line} for line in lines]
    table = pickle.loads(pickle.dumps(REJECTS))  # as a task receives it
    return denylist.match_rows(table, create_rows(REJECTS, rows)).tolist()


def commit_change(lake, change):
    return commit_changes(Lake(lake), [change])


def save_denylist(lake, denylist):
    return commit_change(
        lake,
        denylist.stage_change(
            LakeSnapshot(lake, (Manifest.find(lake) or Manifest()).tables), DataFileWriter(lake)
        ),
    )


def test_match_users_treats_every_spelling_of_a_number_as_one_user():
    denylist = pickle.loads(pickle.dumps(EMPTY.with_users(["101.0", "007"])))
    assert match_users(denylist, "101", "101.000000000", "007") == [True] * 3
    assert match_users(denylist, "7", "1010", None) == [False] * 3


@given(st.text(st.characters(codec="utf-8"), min_size=1, max_size=12))
@example("auth0|abc123")
@example("user:42")
@example('a "b", {c}')
@example("用户\\😀")
def test_match_rows_finds_any_id_in_a_truncated_line(text):
    user_id = normalize_id(f"x{text}", ())
    csv_line = io.StringIO()
    csv.writer(csv_line, quoting=csv.QUOTE_ALL).writerow(["2026-03-01", user_id, "red sh"])
    lines = [
        json.dumps({"user_id": user_id, "query": "red shoes"})[:-6],
        json.dumps({"user_id": user_id}, ensure_ascii=False)[:-2],
        csv_line.getvalue()[:-3],
        f"{user_id}\t2026-03",
    ]
    assert match_lines(EMPTY.with_users([user_id]), *lines) == [True] * 4


def test_match_rows_keeps_lines_of_users_with_a_longer_id():
    lines = ["user:421,q", "superuser:42,q", "user:42-b,q", None]
    assert match_lines(EMPTY.with_users(["user:42"]), *lines) == [False] * 4


def test_match_rows_finds_a_search_id_only_in_lines_of_feedback():
    events = [{"user_id": "ann", "search_id": "17", "day": START.date(), "ts": START}]
    denylist = EMPTY.with_users(["ann"])
    denylist = denylist.with_entries(denylist.digest_searches(create_rows(EVENTS, events)))
    assert match_lines(denylist, "17,item", source="feedback") == [True]
    assert match_lines(denylist, "17,item") == [False]


def test_two_lakes_store_different_digests_of_one_user(tmp_path):
    digests = set()
    for lake in (str(tmp_path / "a"), str(tmp_path / "b")):
        manifest = save_denylist(lake, Denylist.read(lake, None).with_users(["42"]))
        denylist = Denylist.read(lake, manifest)
        assert match_users(denylist, "42", "43") == [True, False]
        digests.update(denylist.to_rows()["digest"].to_pylist())
    assert len(digests) == 2


def test_read_refuses_keyed_digests_without_their_key(tmp_path):
    manifest = save_denylist(str(tmp_path), EMPTY.with_users(["42"]))
    (tmp_path / "forgotten" / "_denylist_key").unlink()
    with pytest.raises(CorruptFileError):
        Denylist.read(str(tmp_path), manifest)


def test_format_1_digests_match_and_are_stored_keyed(tmp_path):
    lake = str(tmp_path)
    ids = ["202.0", "1.2345678E7", "auth0|abc"]
    unsalted = [hashlib.sha256(f"user:{id_}".encode()).hexdigest() for id_ in ids]
    rows = create_rows(FORGOTTEN, [{"digest": digest} for digest in unsalted])
    files = DataFileWriter(lake).write_rows(FORGOTTEN, rows)
    converted = Denylist.read(lake, commit_change(lake, TableChange(FORGOTTEN, files))).apply_key()
    denylist = Denylist.read(lake, save_denylist(lake, converted))

    assert match_users(denylist, "202", "12345678", "203") == [True, True, False]
    assert match_lines(denylist, '{"user_id": "auth0|abc", "que') == [True]
    assert not set(unsalted) & set(denylist.to_rows()["digest"].to_pylist())
