"""The second job of `safro label`: one shuffle by user, to find duplicates and to label.

Only the columns that the rules need are shuffled; candidates stay in their files. Each reduce task
writes its partial labels to a temporary file. Its totals are then merged by day, and the duplicates
that it found by file, in the task that rewrites that file.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import mark_run_starts, to_integers
from etl.days import SECOND_US, get_day_start_us, to_day_number
from etl.engine.exchange import Exchange, NamedTable, Tables, reduce_by_key
from etl.engine.tasks import Stage, count_tasks, group_items
from etl.labels.conflicts import DIGEST_COLUMNS, VERSION_COLUMNS, digest_versions, mark_conflicts
from etl.labels.kernel import KERNEL_COLUMNS, LabelKernel, RowOutcome
from etl.labels.population import DayPart, DaySummary, merge_day_parts, split_by_day, summarize_day
from etl.labels.requests import MAX_REQUEST_GAP_S
from etl.labels.window import LabelWindow
from etl.schemas import ACTIVITY, EVENTS, FEEDBACK, REJECTS, SEARCHES, TABLES
from etl.tables.data_files import (
    DataFileWriter,
    iter_data_file,
    merge_named_batches,
    read_data_files,
    select_schema,
)
from etl.tables.duplicates import mark_duplicates
from etl.tables.snapshot import select_days
from etl.tables.staged_results import write_staged_results
from etl.tables.staging import StagedFile, stage_rows
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_HISTORY = "history"  # the kernel's name for the times of old searches
_SOURCE_TABLES = TABLES | {_HISTORY: SEARCHES}
_ROW_INDEX_BITS = 32  # an address is (file index << _ROW_INDEX_BITS) + the row's index in that file
_SHUFFLED_COLUMNS = {
    EVENTS.name: (*KERNEL_COLUMNS["events"], "rollout", "model"),
    ACTIVITY.name: (*KERNEL_COLUMNS["activity"], "row_hash", "ts"),
    FEEDBACK.name: ("row_hash", "ts"),
    REJECTS.name: ("row_hash", "ts"),
    SEARCHES.name: KERNEL_COLUMNS["searches"],
    _HISTORY: KERNEL_COLUMNS["history"],
}
_STORED = -1  # the file index of every published file, so that its rows precede their copies


@dataclass(frozen=True)
class RelabelPlan:
    """The files that one relabelling may read."""

    writer: DataFileWriter
    timezone: str
    stored: Mapping[str, Sequence[DataFile]]  # the published files that stay, by table name
    staged: Sequence[StagedFile]  # rewritten rows, then input rows
    first_input_index: int  # in `staged`
    has_candidates: bool  # whether requests can conflict


@dataclass
class RowTotals:
    """What became of the rows of one or more partitions."""

    input_outcomes: Counter[RowOutcome] = field(default_factory=Counter)  # of the kept input rows
    window_outcomes: Counter[RowOutcome] = field(default_factory=Counter)  # of the labelled days
    arm_counts: Counter[tuple[date, str | None, str]] = field(default_factory=Counter)
    label_files: list[str] = field(default_factory=list)  # staged results, with the partial labels


class Deduplication(NamedTuple):
    """A staged file's copy without its duplicates."""

    duplicate_count: int
    files: list[StagedFile]  # none if every row was a duplicate


class RelabelResult(NamedTuple):
    totals: RowTotals
    summaries: dict[date, DaySummary]
    deduplications: dict[int, Deduplication]  # by index in plan.staged


class _FileRead(NamedTuple):
    name: str  # a key of _SHUFFLED_COLUMNS
    file: DataFile
    file_index: int = _STORED
    reads_versions: bool = False
    first_us: int | None = None  # earlier rows are skipped


def relabel_users(spark: SparkSession, plan: RelabelPlan, kernel: LabelKernel) -> RelabelResult:
    """Drop the duplicates among `plan.staged`, and stage the partial labels of `kernel.window`."""
    reads = [*_plan_input_reads(plan, kernel.window), *_plan_search_reads(plan, kernel.window)]
    sizes = list(map(_estimate_bytes, reads))
    partition_count = count_tasks(spark, sum(sizes))
    writer, staged, settings = plan.writer, plan.staged, kernel.settings

    def merge_results(key: int | date | None, parts: Iterator[Any]) -> Any:
        if isinstance(key, int):
            return _drop_rows(writer, staged[key], np.concatenate(list(parts)))
        return merge_day_parts(parts, settings) if key else _merge_totals(parts)

    tasks = Stage.from_items(spark, group_items(reads, sizes, partition_count))
    tables = tasks.flat_map(partial(_read_files, has_candidates=plan.has_candidates))
    users = _declare_exchange(plan.has_candidates).shuffle([tables], partition_count)
    process = partial(_process_partition, kernel, writer.lake, plan.first_input_index)
    results = reduce_by_key(users.flat_map(process), merge_results)
    return RelabelResult(
        results.get(None, RowTotals()),
        {key: value for key, value in results.items() if isinstance(key, date)},
        {key: value for key, value in results.items() if isinstance(key, int)},
    )


def _declare_exchange(has_candidates: bool) -> Exchange:
    """Input tables gain `address`, and events with candidates the DIGEST_COLUMNS."""
    schemas, keys = {}, {}
    for name, columns in _SHUFFLED_COLUMNS.items():
        table = _SOURCE_TABLES[name]
        added = [] if table == SEARCHES else ["address"]
        added += DIGEST_COLUMNS if table == EVENTS and has_candidates else ()
        schemas[name] = pa.schema([*select_schema(table, columns), *((n, "int64") for n in added)])
        # Feedback and rejects may have no user. They are shuffled only to find their duplicates.
        keys[name] = "user_id" if "user_id" in columns else "row_hash"
    return Exchange(schemas, keys)


def _plan_input_reads(plan: RelabelPlan, window: LabelWindow) -> Iterator[_FileRead]:
    """Yield the files of the days that are labelled, or that may have gained a duplicate."""
    first_days = {EVENTS.name: window.events_from, ACTIVITY.name: window.labels_from}
    context_day = None if window.is_empty else window.events_from - timedelta(days=1)
    for name in (EVENTS.name, ACTIVITY.name, FEEDBACK.name, REJECTS.name):
        days: dict[date | None, list[tuple[int, DataFile]]] = defaultdict(list)
        for file in plan.stored[name]:
            days[file.partition["day"]].append((_STORED, file))
        for index, staged in enumerate(plan.staged):
            if staged.table_name == name:
                days[staged.day].append((index, staged.file))
        for day, files in days.items():
            last_index = files[-1][0]
            is_labelled = (
                day is not None and first_days.get(name, date.max) <= day <= window.through
            )
            has_new_events = name == EVENTS.name and last_index >= plan.first_input_index
            if is_labelled or has_new_events or (last_index != _STORED and len(files) > 1):
                reads_versions = has_new_events and plan.has_candidates
                yield from (_FileRead(name, file, index, reads_versions) for index, file in files)
            elif name == EVENTS.name and day == context_day:
                # A request from the day's last hour may have later rows inside the window.
                start_us = get_day_start_us(window.events_from, plan.timezone)
                first_us = start_us - MAX_REQUEST_GAP_S * SECOND_US
                yield from (_FileRead(name, file, first_us=first_us) for _, file in files)


def _plan_search_reads(plan: RelabelPlan, window: LabelWindow) -> Iterator[_FileRead]:
    first_day = min(window.history_from, window.searches_from)
    last_day = window.events_from - timedelta(days=1)
    files = select_days(plan.stored[SEARCHES.name], first_day, last_day)
    for file in sorted(files, key=lambda file: file.partition["day"]):
        is_recent = file.partition["day"] >= window.searches_from
        yield _FileRead(SEARCHES.name if is_recent else _HISTORY, file)


def _estimate_bytes(read: _FileRead) -> int:
    """Return the approximate size in memory of the columns that `read` shuffles."""
    if read.name not in (EVENTS.name, SEARCHES.name) or read.first_us is not None:
        return 40 * read.file.rows
    # A large file has long queries, or candidates, which are not shuffled.
    return min(max(2 * read.file.size, 128 * read.file.rows), 1024 * read.file.rows)


def _read_files(reads: Sequence[_FileRead], has_candidates: bool) -> Iterator[NamedTable]:
    return merge_named_batches(
        (read.name, rows) for read in reads for rows in _read_file(read, has_candidates)
    )


def _read_file(read: _FileRead, has_candidates: bool) -> Iterator[pa.Table]:
    table = _SOURCE_TABLES[read.name]
    columns = _SHUFFLED_COLUMNS[read.name]
    address = read.file_index << _ROW_INDEX_BITS
    extra_columns = VERSION_COLUMNS if read.reads_versions else ()
    for batch in iter_data_file(table, read.file, [*columns, *extra_columns]):
        rows = batch.select(columns)
        if table != SEARCHES:
            rows = rows.append_column("address", pa.array(np.arange(address, address + len(rows))))
            address += len(rows)
        if table == EVENTS and has_candidates:
            zeros = dict.fromkeys(DIGEST_COLUMNS, pa.array(np.zeros(len(rows), np.int64)))
            digests = digest_versions(batch) if read.reads_versions else zeros
            for name in DIGEST_COLUMNS:
                rows = rows.append_column(name, digests[name])
        if read.first_us is not None:
            rows = rows.filter(to_integers(rows["ts"]) >= read.first_us)
        yield rows


def _process_partition(
    kernel: LabelKernel, lake: str, first_input_index: int, tables: Tables
) -> Iterator[tuple[int | date | None, np.ndarray | DayPart | RowTotals]]:
    """Yield the indices of duplicate rows by file index, totals by day, and the rest under None."""
    tables = {name: rows.combine_chunks() for name, rows in tables.items()}
    result, duplicate_masks = RowTotals(), {}
    for name, rows in tables.items():
        if "address" in rows.column_names:
            addresses = rows["address"].to_numpy()
            duplicate_masks[name] = mark_duplicates(rows, addresses)
            duplicates = np.sort(addresses[duplicate_masks[name] & (addresses >= 0)])
            starts = np.flatnonzero(mark_run_starts(duplicates >> _ROW_INDEX_BITS))
            for part in np.split(duplicates, starts)[1:]:
                yield int(part[0] >> _ROW_INDEX_BITS), part.astype(np.uint32)

    partial_labels, requests, outcomes = kernel.label_users(tables)
    if partial_labels is not None:
        rows_by_day = dict(split_by_day(partial_labels))
        result.label_files.append(write_staged_results(lake, rows_by_day))
        yield from ((day, summarize_day(rows)) for day, rows in rows_by_day.items())
    if (events := tables[EVENTS.name]).num_rows:
        addresses, days = events["address"].to_numpy(), to_integers(events["day"])
        if DIGEST_COLUMNS[0] in events.column_names:
            outcomes[mark_conflicts(events, requests.row_requests, addresses)] = RowOutcome.CONFLICT
        is_kept = ~duplicate_masks[EVENTS.name]
        is_input = addresses >> _ROW_INDEX_BITS >= first_input_index
        first_day, last_day = map(to_day_number, (kernel.window.events_from, kernel.window.through))
        result.input_outcomes = _count_outcomes(outcomes[is_kept & is_input])
        result.window_outcomes = _count_outcomes(
            outcomes[is_kept & (days >= first_day) & (days <= last_day)]
        )
        result.arm_counts = _count_arms(events, requests.first_rows)
    yield None, result


def _merge_totals(parts: Iterable[RowTotals]) -> RowTotals:
    totals = RowTotals()
    for part in parts:
        totals.input_outcomes += part.input_outcomes
        totals.window_outcomes += part.window_outcomes
        totals.arm_counts += part.arm_counts
        totals.label_files += part.label_files
    return totals


def _drop_rows(writer: DataFileWriter, staged: StagedFile, indices: np.ndarray) -> Deduplication:
    if len(indices) == staged.file.rows:
        return Deduplication(len(indices), [])
    table, is_kept = TABLES[staged.table_name], np.ones(staged.file.rows, bool)
    is_kept[indices] = False
    rows = read_data_files(table, [staged.file]).filter(is_kept)
    return Deduplication(len(indices), stage_rows(writer, table, rows))


def _count_outcomes(outcomes: np.ndarray) -> Counter[RowOutcome]:
    counts = np.bincount(outcomes, minlength=len(RowOutcome))
    return Counter({outcome: int(counts[outcome]) for outcome in RowOutcome})


def _count_arms(events: pa.Table, first_rows: np.ndarray) -> Counter[tuple[date, str | None, str]]:
    """Return the number of requests by day, rollout and model, where a model is logged."""
    keys = ["day", "rollout", "model"]
    rows = first_rows[pc.is_valid(events["model"]).to_numpy()[first_rows]]
    if not len(rows):
        return Counter()
    counts = events.select(keys).take(rows).group_by(keys, use_threads=False)
    return Counter(
        {
            (row["day"], row["rollout"], row["model"]): row["count_all"]
            for row in counts.aggregate([([], "count_all")]).to_pylist()
        }
    )
