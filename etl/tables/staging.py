"""Staging the rows of the input tables as uncommitted files, and rewriting stored rows that way."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from etl.engine.tasks import plan_tasks, run_tasks
from etl.schemas import TABLES, Table
from etl.tables.data_files import (
    COMPRESSION_RATIO,
    DataFileWriter,
    iter_data_file,
    merge_named_batches,
)
from etl.tables.duplicates import mark_duplicates
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_BUFFER_BYTES = 64 << 20  # rows are collected up to this size before files are written

type TableRows = Iterable[tuple[Table, pa.Table]]
type RowEdit = Callable[[Table, pa.Table], TableRows]


class StagedFile(NamedTuple):
    """A data file that no commit names yet."""

    table_name: str
    file: DataFile

    @property
    def day(self) -> date | None:
        """The file's partition."""
        return self.file.partition["day"]


@dataclass(frozen=True)
class Rewrite:
    """Files of the input tables to remove, by table name, and the files that replace them."""

    removed: Mapping[str, Sequence[DataFile]] = field(default_factory=dict)
    added: Sequence[StagedFile] = ()


def stage_rows(writer: DataFileWriter, table: Table, rows: pa.Table) -> list[StagedFile]:
    """Write one file for each day of `rows`."""
    return [StagedFile(table.name, file) for file in writer.write_rows(table, rows)]


def stage_input_rows(
    writer: DataFileWriter, batches: TableRows
) -> tuple[list[StagedFile], Counter[str]]:
    """Write batches of the input tables. Return the files, and the copies dropped by table.

    Only copies that meet in one buffer are dropped here. Relabelling finds the rest.
    """
    files, duplicate_counts = [], Counter[str]()
    named_batches = ((table.name, rows) for table, rows in batches if rows.num_rows)
    for name, rows in merge_named_batches(named_batches, _BUFFER_BYTES):
        if (is_duplicate := mark_duplicates(rows)).any():
            duplicate_counts[name] += int(is_duplicate.sum())
            rows = rows.filter(~is_duplicate)
        files += stage_rows(writer, TABLES[name], rows)
    return files, duplicate_counts


def rewrite_files(
    spark: SparkSession,
    writer: DataFileWriter,
    files: Mapping[str, Sequence[DataFile]],
    edit: RowEdit,
) -> Rewrite:
    """Stage the rows that `edit` yields for each batch of `files`, given by table name."""

    def rewrite_group(group: Sequence[tuple[Table, DataFile]]) -> list[StagedFile]:
        batches = ((table, rows) for table, file in group for rows in iter_data_file(table, file))
        return stage_input_rows(writer, (pair for batch in batches for pair in edit(*batch)))[0]

    items = [(TABLES[name], file) for name, table_files in files.items() for file in table_files]
    tasks = plan_tasks(spark, items, [file.size * COMPRESSION_RATIO for _, file in items])
    return Rewrite(files, [f for added in run_tasks(spark, rewrite_group, tasks) for f in added])


def select_files(files: Iterable[StagedFile], table: Table) -> list[DataFile]:
    """Return those of `files` that belong to `table`."""
    return [staged.file for staged in files if staged.table_name == table.name]


def count_rows(files: Iterable[StagedFile], table: Table) -> int:
    """Return the number of rows in those of `files` that belong to `table`."""
    return sum(file.rows for file in select_files(files, table))
