"""Staging rows as validated, uncommitted data files, and rewriting stored rows that way."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from etl.engine.tasks import plan_tasks, run_tasks
from etl.labels.population import split_by_day
from etl.schemas import EVENTS, TABLES, Table
from etl.tables.data_files import DataFileWriter, iter_data_file
from etl.tables.duplicates import mark_duplicates
from etl.tables.weight_counts import WeightCounts, count_weights
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_BUFFER_BYTES = 64 << 20  # rows are collected up to this size before files are written
COMPRESSION_RATIO = 3  # roughly: bytes in memory per byte in a file

type TableRows = Iterable[tuple[Table, pa.Table]]
type RowEdit = Callable[[Table, pa.Table], TableRows]
type RowValidator = Callable[[Table, pa.Table], Counter[str]]


class StagedFile(NamedTuple):
    """A data file that no commit names yet, with the totals of its rows."""

    table_name: str
    file: DataFile
    validation_counts: Counter[str]
    weight_counts: WeightCounts

    @property
    def day(self) -> date | None:
        """The file's partition."""
        return self.file.partition["day"]


@dataclass(frozen=True)
class FileStager:
    """Writes files in tasks, and counts rule violations on exactly the rows that it writes."""

    writer: DataFileWriter
    validate_rows: RowValidator

    def stage_day(self, table: Table, rows: pa.Table) -> StagedFile:
        """Write `rows`, which are all of one day, as one file."""
        rows = rows.select(list(table.columns))
        (file,) = self.writer.write_rows(table, rows)
        weight_counts = count_weights(rows["weights"]) if table == EVENTS else Counter()
        return StagedFile(table.name, file, self.validate_rows(table, rows), weight_counts)

    def stage_input_rows(self, batches: TableRows) -> tuple[list[StagedFile], Counter[str]]:
        """Write batches of the input tables. Return the files, and the copies dropped by table.

        Only copies that meet in one buffer are dropped here. Relabelling finds the rest.
        """
        files, duplicate_counts = [], Counter[str]()
        for table, rows in _buffer_batches(batches):
            if (is_duplicate := mark_duplicates(rows)).any():
                duplicate_counts[table.name] += int(is_duplicate.sum())
                rows = rows.filter(~is_duplicate)
            files += [self.stage_day(table, day_rows) for _, day_rows in split_by_day(rows)]
        return files, duplicate_counts


@dataclass(frozen=True)
class Rewrite:
    """Files of the input tables to remove, by table name, and the files that replace them."""

    removed: Mapping[str, Sequence[DataFile]] = field(default_factory=dict)
    removed_weight_counts: WeightCounts = field(default_factory=Counter)
    added: Sequence[StagedFile] = ()


def rewrite_files(
    spark: SparkSession, stager: FileStager, files: Mapping[str, Sequence[DataFile]], edit: RowEdit
) -> Rewrite:
    """Stage the rows that `edit` yields for each batch of `files`, given by table name."""
    items = [(name, file) for name, table_files in files.items() for file in table_files]
    tasks = plan_tasks(spark, items, [file.size * COMPRESSION_RATIO for _, file in items])
    added, removed_weight_counts = [], Counter[tuple[float, ...] | None]()
    for staged_files, weight_counts in run_tasks(
        spark, partial(_rewrite_group, stager, edit), tasks
    ):
        added += staged_files
        removed_weight_counts += weight_counts
    return Rewrite(files, removed_weight_counts, added)


def select_files(files: Iterable[StagedFile], table: Table) -> list[DataFile]:
    """Return those of `files` that belong to `table`."""
    return [staged.file for staged in files if staged.table_name == table.name]


def count_rows(files: Iterable[StagedFile], table: Table) -> int:
    """Return the number of rows in those of `files` that belong to `table`."""
    return sum(file.rows for file in select_files(files, table))


def _rewrite_group(
    stager: FileStager, edit: RowEdit, files: Sequence[tuple[str, DataFile]]
) -> tuple[list[StagedFile], WeightCounts]:
    removed_weight_counts: WeightCounts = Counter()

    def iter_edited_batches() -> TableRows:
        for name, file in files:
            for rows in iter_data_file(TABLES[name], file):
                if name == EVENTS.name:
                    removed_weight_counts.update(count_weights(rows["weights"]))
                yield from edit(TABLES[name], rows)

    staged_files, _ = stager.stage_input_rows(iter_edited_batches())
    return staged_files, removed_weight_counts


def _buffer_batches(batches: TableRows) -> Iterator[tuple[Table, pa.Table]]:
    """Yield each table's rows in concatenations of about _BUFFER_BYTES."""
    pending: dict[str, list[pa.Table]] = defaultdict(list)
    byte_counts = Counter[str]()
    for table, rows in batches:
        if rows.num_rows:
            pending[table.name].append(rows)
            byte_counts[table.name] += rows.nbytes
        if byte_counts[table.name] >= _BUFFER_BYTES:
            del byte_counts[table.name]
            yield table, pa.concat_tables(pending.pop(table.name))
    for name, parts in pending.items():
        yield TABLES[name], pa.concat_tables(parts)
