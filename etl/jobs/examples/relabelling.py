"""Updating the labels of a day of `examples` whose candidates are unchanged.

A label changes for up to a week after its search. The packed candidates are then copied from the
published file, which is several times as fast as merging them from `events` again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from etl.jobs.examples.day_inputs import LABEL_COLUMNS, SEARCH_KEY, LabelInputs, find_searches
from etl.jobs.examples.staging import ChangeStager, FileChanges, merge_changes
from etl.schemas import EXAMPLES
from etl.tables.data_files import read_data_files
from safro.lake.delta_files import DataFile


@dataclass(frozen=True)
class DayRelabel:
    """The inputs of one day."""

    labels: LabelInputs
    example_files: Sequence[DataFile]


def relabel_days(days: Sequence[DayRelabel], stager: ChangeStager) -> FileChanges:
    """Stage a copy, with current labels and history, of each file in which they changed."""
    return merge_changes(_relabel_day(day, stager) for day in days)


def _relabel_day(day: DayRelabel, stager: ChangeStager) -> FileChanges:
    searches = day.labels.read_searches()
    stored = read_data_files(EXAMPLES, day.example_files, [*SEARCH_KEY, *LABEL_COLUMNS])
    labels = searches.take(find_searches(stored, searches))
    parts, offset = [], 0
    for file in day.example_files:
        current, previous = (rows.slice(offset, file.rows) for rows in (labels, stored))
        offset += file.rows
        if not current.select(LABEL_COLUMNS).equals(previous.select(LABEL_COLUMNS)):
            other_columns = [name for name in EXAMPLES.columns if name not in LABEL_COLUMNS]
            rows = read_data_files(EXAMPLES, [file], other_columns)
            for name in LABEL_COLUMNS:
                rows = rows.append_column(name, current[name])
            parts.append(stager.stage_rows(EXAMPLES, rows, replaced=[file]))
    return merge_changes(parts)
