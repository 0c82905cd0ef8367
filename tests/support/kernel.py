"""Running the label kernel on a small log in this process, with no Spark."""

import pyarrow as pa

from etl.arrays import to_integers
from etl.ingest.row_hash import complete_rows
from etl.ingest.zones import compute_day_numbers
from etl.labels.kernel import LabelKernel
from etl.labels.population import (
    build_day_contexts,
    complete_labels,
    merge_day_parts,
    split_by_day,
    summarize_day,
)
from etl.labels.relatedness.rule import Relatedness
from etl.labels.window import LabelWindow
from etl.schemas import EVENTS, LABELS
from tests.support.tables import build_rows


def build_events(rows, timezone="UTC"):
    """Return (user, time, query[, search id[, context]]) rows as rows of `events`."""
    names = ("user_id", "ts", "query", "search_id", "context")
    events = build_rows(EVENTS, [dict(zip(names, row, strict=False)) for row in rows])
    events = complete_rows(EVENTS, events).drop_columns("day")
    days = compute_day_numbers(to_integers(events["ts"]), timezone)
    return events.append_column("day", pa.array(days, pa.date32()))


def run_kernel(tables, window, settings, earlier_user_counts=None):
    """Return the partial labels and the rows of `labels` for the kernel's input `tables`."""
    partial_labels = (
        LabelKernel(settings, Relatedness(settings), window).label_users(tables).partial_labels
    )
    if partial_labels is None:
        return None, LABELS.arrow_schema.empty_table()
    by_day = dict(split_by_day(partial_labels))
    summaries = {
        day: merge_day_parts([summarize_day(rows)], settings) for day, rows in by_day.items()
    }
    contexts = build_day_contexts(summaries, earlier_user_counts or {}, window.through, settings)
    labels = [complete_labels(rows, contexts[day], settings) for day, rows in by_day.items()]
    return partial_labels, pa.concat_tables(labels)


def label_rows(rows, through, settings, timezone="UTC", activity=()):
    """Return the rows of `labels`, as dicts, that a backfill of `rows` gives."""
    tables = {"events": build_events(rows, timezone)}
    if activity:
        tables["activity"] = build_events([(*row, "") for row in activity], timezone)
    return run_kernel(tables, LabelWindow.cover_from(through), settings)[1].to_pylist()
