"""Updating the labels of a day of `examples` whose candidates are unchanged.

A label changes for up to a week after its search. The packed candidates are then copied from the
published file, which is several times as fast as merging them from `events` again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from etl.jobs.examples.day_inputs import LABEL_COLUMNS, SEARCH_KEY, LabelInputs, find_searches
from etl.schemas import EXAMPLES
from etl.tables.data_files import DataFileWriter, read_data_files
from safro.lake.delta_files import DataFile


@dataclass(frozen=True)
class DayRelabel:
    """The inputs of one day."""

    labels: LabelInputs
    example_files: Sequence[DataFile]


def relabel_day(
    day: DayRelabel, writer: DataFileWriter
) -> Iterator[tuple[DataFile, list[DataFile]]]:
    """Yield each file whose labels or history changed, with its staged, current copy."""
    searches = day.labels.read_searches()
    stored = read_data_files(EXAMPLES, day.example_files, [*SEARCH_KEY, *LABEL_COLUMNS])
    labels = searches.take(find_searches(stored, searches))
    offset = 0
    for file in day.example_files:
        current, previous = (rows.slice(offset, file.rows) for rows in (labels, stored))
        offset += file.rows
        if not current.select(LABEL_COLUMNS).equals(previous.select(LABEL_COLUMNS)):
            other_columns = [name for name in EXAMPLES.columns if name not in LABEL_COLUMNS]
            rows = read_data_files(EXAMPLES, [file], other_columns)
            for name in LABEL_COLUMNS:
                rows = rows.append_column(name, current[name])
            yield file, writer.write_rows(EXAMPLES, rows)
