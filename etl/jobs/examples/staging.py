"""Writing uncommitted files of `examples` and `history`, and counting their rule violations."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from etl.schemas import Table
from etl.tables.data_files import DataFileWriter
from safro.lake.delta_files import DataFile


@dataclass(frozen=True)
class FileChanges:
    """Files to add to a table and to remove from it, and the rule counts of the added rows."""

    added: list[DataFile] = field(default_factory=list)
    removed: list[DataFile] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class ChangeStager:
    """Passed to tasks. `count_violations` is that of `expectations.rules`."""

    writer: DataFileWriter
    count_violations: Callable[[Table, pa.Table], Counter[str]]

    def stage_rows(
        self, table: Table, rows: pa.Table, replaced: Iterable[DataFile] = ()
    ) -> FileChanges:
        """Write `rows`, and return the files that take the place of `replaced`."""
        rows = rows.select(list(table.columns)).cast(table.arrow_schema)
        added = self.writer.write_rows(table, rows)
        return FileChanges(added, list(replaced), self.count_violations(table, rows))


def merge_changes(parts: Iterable[FileChanges]) -> FileChanges:
    """Return the union of `parts`."""
    merged = FileChanges()
    for part in parts:
        merged.added.extend(part.added)
        merged.removed.extend(part.removed)
        merged.counts.update(part.counts)
    return merged
