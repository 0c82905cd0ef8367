"""Edits of stored input rows: a new time zone, and the removal of days and of cut rows."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import to_integers
from etl.ingest.zones import compute_day_numbers, convert_clock_to_instant
from etl.jobs.label.ingestion import INPUT_TABLES
from etl.schemas import REJECTS, Table
from etl.tables.snapshot import LakeSnapshot
from etl.tables.staging import TableRows
from safro.lake.delta_files import DataFile
from safro.lake.manifest import UnterminatedRow


@dataclass(frozen=True)
class StoredRowEdit:
    """Drops `outdated_rows`, moves rows to `new_timezone`, if any, then drops `replaced_days`."""

    new_timezone: str | None
    replaced_days: Collection[date]
    replaced_inputs: Collection[str]  # the keys of INPUT_TABLES whose days are dropped
    outdated_rows: Collection[UnterminatedRow] = ()

    def list_affected_files(self, snapshot: LakeSnapshot) -> dict[str, list[DataFile]]:
        """Return the published files that this edit changes, by table name."""
        outdated_days = {(row.table, row.day) for row in self.outdated_rows}
        return {
            table.name: [
                file
                for file in snapshot.list_files(table)
                if self.new_timezone
                or (table.name, file.partition["day"]) in outdated_days
                or (self._is_replaced(table) and file.partition["day"] in self.replaced_days)
            ]
            for table in (*INPUT_TABLES.values(), REJECTS)
        }

    def edit_rows(self, table: Table, rows: pa.Table) -> TableRows:
        """Yield `table` with what remains of its `rows`."""
        for row in (row for row in self.outdated_rows if row.table == table.name):
            has_time = rows["ts"].cast(pa.int64()).fill_null(0).to_numpy() == (row.time_us or 0)
            rows = rows.filter(~(has_time & (rows["row_hash"].to_numpy() == row.row_hash)))
        if self.new_timezone:
            rows = _move_to_zone(rows, self.new_timezone)
        if self._is_replaced(table):
            is_dropped = pc.is_in(rows["day"], pa.array(self.replaced_days, pa.date32()))
            if table == REJECTS:
                sources = pa.array(self.replaced_inputs, pa.string())
                is_dropped = pc.and_(is_dropped, pc.is_in(rows["source"], sources))
            rows = rows.filter(pc.invert(is_dropped))
        yield table, rows

    def _is_replaced(self, table: Table) -> bool:
        return table == REJECTS or any(table == INPUT_TABLES[n] for n in self.replaced_inputs)


def _move_to_zone(rows: pa.Table, timezone: str) -> pa.Table:
    """Return `rows` with `day` in `timezone`, and `ts` too where the log gave no zone."""
    times_us = to_integers(rows["ts"]).copy()
    has_clock = rows["clock_us"].is_valid().to_numpy()
    times_us[has_clock] = convert_clock_to_instant(
        to_integers(rows["clock_us"])[has_clock], timezone
    )
    has_no_time = rows["ts"].is_null().to_numpy()
    days = compute_day_numbers(times_us, timezone).astype("int32")
    for name, values in (("ts", times_us), ("day", days)):
        column = pa.array(values, rows[name].type, mask=has_no_time)
        rows = rows.set_column(rows.schema.get_field_index(name), name, column)
    return rows
