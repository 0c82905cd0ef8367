"""A lake built from commits alone, for tests that need no Spark."""

import os
import time
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from etl.schemas import ACTIVITY
from etl.tables.data_files import read_data_files
from etl.tables.lake import Lake
from etl.tables.snapshot import LakeSnapshot, LakeUpdate, TableChange
from etl.tables.transaction import begin_transaction


def commit_changes(lake, changes, publish=True):
    """Commit `changes` with no validation, and return the manifest that publishes them."""
    with begin_transaction(lake, create=True) as transaction:
        manifest = transaction.commit_update(
            LakeUpdate(transaction.manifest, changes), lambda _: None
        )
        if publish:
            transaction.publish_manifest(manifest)
    return manifest


def commit_user(lake, user_id, table=ACTIVITY, append=False, publish=False):
    """Commit one row of `user_id`, and return the manifest that publishes it."""
    row = {"user_id": user_id, "day": date(2026, 3, 1), "split": "train", "shard": 0}
    rows = pa.Table.from_pylist([row], table.arrow_schema)
    with begin_transaction(lake, create=True) as transaction:
        added = transaction.file_writer.write_rows(table, rows)
        change = TableChange(table, added, [] if append else transaction.snapshot.list_files(table))
        manifest = transaction.commit_update(
            LakeUpdate(transaction.manifest, [change]), lambda _: None
        )
        if publish:
            transaction.publish_manifest(manifest)
    return manifest


def publish_user(location, user_id, table=ACTIVITY, append=False):
    """Publish a version of `table` with one row of `user_id`, and return the lake."""
    commit_user(lake := Lake(location), user_id, table, append, publish=True)
    return lake


def read_users(lake, table=ACTIVITY, version=None):
    """Return the sorted user ids of `version` of `table`, by default the published one."""
    versions = lake.read_manifest().tables if version is None else {table.name: version}
    files = LakeSnapshot(lake.location, versions).list_files(table)
    return sorted(read_data_files(table, files, ["user_id"])["user_id"].to_pylist())


def read_tree(directory):
    """Return the content of every file below `directory`, by path."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def find_files_with(lake, text):
    def contains_text(file):
        if file.suffix == ".parquet":
            return text in str(pq.ParquetFile(file).read().to_pydict())
        return text.encode() in file.read_bytes()

    return [file for file in lake.rglob("*") if file.is_file() and contains_text(file)]


def age_files(directory, days):
    """Move the modification time of every file below `directory` to `days` ago."""
    modified_at = time.time() - days * 86_400
    for path in Path(directory).rglob("*"):
        os.utime(path, (modified_at, modified_at))
