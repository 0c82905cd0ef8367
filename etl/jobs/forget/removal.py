"""Removing users from `examples` and `history`, of format 1 or 2."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks
from etl.engine.tasks import plan_tasks, run_tasks
from etl.schemas import EXAMPLES, HISTORY, Table
from etl.tables.commits import LakeSnapshot, TableChange
from etl.tables.data_files import DataFileWriter, read_data_files
from safro.identity import normalize_user_ids
from safro.lake.delta_files import DataFile
from safro.lake.example_shards import get_shard_day

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# All files of one version must have the same columns, so a format 1 file keeps its own.
_FORMAT_1_EXAMPLES = replace(
    EXAMPLES,
    columns={k: v for k, v in EXAMPLES.columns.items() if k not in ("feedback_totals", "model")},
)


def remove_users(
    spark: SparkSession, snapshot: LakeSnapshot, writer: DataFileWriter, user_ids: Collection[str]
) -> list[TableChange]:
    """Stage a copy without `user_ids` of each file of `examples` and `history` that has them."""
    changes = []
    for table in (EXAMPLES, HISTORY):
        if files := _find_files_with_users(spark, table, snapshot.list_files(table), user_ids):
            rewrite = partial(_rewrite_files, table=table, writer=writer, user_ids=user_ids)
            added = chain.from_iterable(run_tasks(spark, rewrite, _group_files(spark, files)))
            changes.append(TableChange(table, list(added), files))
    return changes


def find_versions_with_users(
    spark: SparkSession, lake: str, versions: Collection[int], user_ids: Collection[str]
) -> set[int]:
    """Return those `versions` of `examples` that have a row of any of `user_ids`."""
    files = {v: LakeSnapshot(lake, {EXAMPLES.name: v}).list_files(EXAMPLES) for v in versions}
    distinct = {file.location: file for file in chain.from_iterable(files.values())}
    matches = _find_files_with_users(spark, EXAMPLES, list(distinct.values()), user_ids)
    locations = {file.location for file in matches}
    return {v for v in versions if any(file.location in locations for file in files[v])}


def _find_files_with_users(
    spark: SparkSession, table: Table, files: Sequence[DataFile], user_ids: Collection[str]
) -> list[DataFile]:
    select = partial(_select_files, table=table, user_ids=user_ids)
    return list(chain.from_iterable(run_tasks(spark, select, _group_files(spark, files))))


def _group_files(spark: SparkSession, files: Sequence[DataFile]) -> list[list[DataFile]]:
    return plan_tasks(spark, files, [file.size for file in files])


def _select_files(
    files: Sequence[DataFile], table: Table, user_ids: Collection[str]
) -> list[DataFile]:
    return [
        file
        for file in files
        if _match_users(read_data_files(table, [file], ["user_id"]), user_ids).true_count
    ]


def _rewrite_files(
    files: Sequence[DataFile], table: Table, writer: DataFileWriter, user_ids: Collection[str]
) -> list[DataFile]:
    added = []
    for file in files:
        is_format_1 = table == EXAMPLES and get_shard_day(file.partition["shard"]) is None
        file_table = _FORMAT_1_EXAMPLES if is_format_1 else table
        rows = read_data_files(file_table, [file])
        added += writer.write_rows(file_table, rows.filter(pc.invert(_match_users(rows, user_ids))))
    return added


def _match_users(rows: pa.Table, user_ids: Collection[str]) -> pa.BooleanArray:
    """Compare canonical ids: format 1 may store the user 101 as `101.0`."""
    stored = normalize_user_ids(combine_chunks(rows["user_id"]), ())
    return pc.is_in(
        stored, normalize_user_ids(pa.array(user_ids, pa.string()), ()), skip_nulls=True
    )
