"""Staging the tables of a lake without the rows of some users."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks
from etl.feedback.rules import FeedbackRules
from etl.jobs.forget.denylist import Denylist
from etl.jobs.forget.feedback_rows import find_forgotten_feedback
from etl.jobs.label.ingestion import StagedInputs, drop_denylisted_rows
from etl.jobs.label.update import UpdateContext, compute_update
from etl.schemas import EVENTS, EXAMPLES, FEEDBACK, TABLES, Table, get_history_table
from etl.tables.data_files import DataFileWriter, read_data_files
from etl.tables.scan import distribute_files
from etl.tables.snapshot import LakeSnapshot, LakeUpdate, TableChange
from etl.tables.staging import TableRows, rewrite_files
from safro.identity import normalize_user_ids
from safro.lake import storage
from safro.lake.delta_files import DataFile, read_footer

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def remove_denylisted_rows(
    context: UpdateContext,
    denylist: Denylist,
    days_by_table: Mapping[str, Collection[date | None]],
    rules: FeedbackRules,
) -> LakeUpdate:
    """Stage `days_by_table` of the input tables without the rows of `denylist`, and relabel.

    The feedback that joins its requests is removed too.
    """
    through, list_files = context.manifest.through, context.snapshot.list_files
    assert through is not None
    feedback = find_forgotten_feedback(
        context.spark, denylist, list_files(FEEDBACK), list_files(EVENTS), rules
    )
    days_by_table = {
        **days_by_table,
        FEEDBACK.name: {*days_by_table[FEEDBACK.name], *feedback.days},
    }
    files = {
        name: [file for file in list_files(TABLES[name]) if file.partition["day"] in days]
        for name, days in days_by_table.items()
    }

    def drop_rows(table: Table, rows: pa.Table) -> TableRows:
        for _, remaining in drop_denylisted_rows(denylist, table, rows):
            yield from feedback.drop_rows(table, remaining)

    rewrite = rewrite_files(context.spark, context.file_writer, files, drop_rows)
    return compute_update(context, rewrite, StagedInputs.merge_parts([]), through)


def remove_users(
    spark: SparkSession,
    snapshot: LakeSnapshot,
    writer: DataFileWriter,
    user_ids: Collection[str],
    history_features: Sequence[str],
) -> list[TableChange]:
    """Stage a copy without `user_ids` of each file of `examples` and `history` that has them."""
    changes = []
    for table in (EXAMPLES, get_history_table(history_features)):
        if files := _find_files_with_users(spark, table, snapshot.list_files(table), user_ids):
            rewrite = partial(_rewrite_files, table=table, writer=writer, user_ids=user_ids)
            added = distribute_files(spark, files).flat_map(rewrite).collect()
            changes.append(TableChange(table, added, files))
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
    return distribute_files(spark, files).flat_map(select).collect() if files else []


def _select_files(
    files: Sequence[DataFile], table: Table, user_ids: Collection[str]
) -> list[DataFile]:
    return [
        file
        for file in files
        if storage.path_exists(file.location)  # another writer's VACUUM deletes old versions
        and _match_users(read_data_files(table, [file], ["user_id"]), user_ids).true_count
    ]


def _rewrite_files(
    files: Sequence[DataFile], table: Table, writer: DataFileWriter, user_ids: Collection[str]
) -> list[DataFile]:
    added = []
    for file in files:
        # A file may be older than a column, and readers give that a default where it is absent.
        names = {*read_footer(file.location).schema.to_arrow_schema().names, *table.partitions}
        file_table = replace(table, columns={k: v for k, v in table.columns.items() if k in names})
        rows = read_data_files(file_table, [file])
        added += writer.write_rows(file_table, rows.filter(pc.invert(_match_users(rows, user_ids))))
    return added


def _match_users(rows: pa.Table, user_ids: Collection[str]) -> pa.BooleanArray:
    """Compare canonical ids: a version that an old run pins may store 101 as `101.0`."""
    stored = normalize_user_ids(combine_chunks(rows["user_id"]), ())
    return pc.is_in(
        stored, normalize_user_ids(pa.array(user_ids, pa.string()), ()), skip_nulls=True
    )
