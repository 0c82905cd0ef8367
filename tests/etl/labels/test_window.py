from datetime import timedelta

import pyarrow.compute as pc
import pytest

from etl.labels.population import split_by_day, summarize_day
from etl.labels.window import LabelWindow, find_label_window
from etl.settings import LabelSettings
from safro.lake.manifest import DayStats
from tests.support.kernel import build_events, run_kernel
from tests.support.logs import add_reused_ids, generate_log, get_day, get_time

SETTINGS = LabelSettings(related="always", gap_days=2, baseline_days=4, baseline_min_users=4)


def select_days(rows, first_day, stop_day):
    return rows.filter((pc.field("day") >= first_day) & (pc.field("day") < stop_day))


def sort_labels(labels):
    return sorted(labels.to_pylist(), key=lambda row: (row["user_id"], row["ts"], row["query"]))


def test_window_looks_back_by_the_label_horizon_and_the_baseline():
    window = find_label_window(get_day(40), get_day(40), {}, LabelSettings(), "UTC")
    assert window == LabelWindow(get_day(5), get_day(33), get_day(33), get_day(40), get_day(40))


def test_window_includes_a_search_that_is_still_being_repeated():
    last_request_us = int(get_time(39, 86_000).timestamp() * 1e6)
    days = {get_day(35): DayStats(last_request_us=last_request_us)}
    window = find_label_window(get_day(40), get_day(40), days, LabelSettings(), "UTC")
    assert (window.events_from, window.labels_from) == (get_day(35), get_day(28))


def test_window_is_empty_if_only_waiting_days_changed():
    assert find_label_window(get_day(41), get_day(40), {}, LabelSettings(), "UTC").is_empty


@pytest.mark.parametrize("seed", range(12))
def test_relabelling_the_window_equals_a_backfill(seed):
    changed_day, through = get_day(8 + seed), get_day(22)
    rows = add_reused_ids(generate_log(seed, users=15), seed)
    rows += [("pager", get_time(6, 1500 * index), "news", None) for index in range(400)]
    # Some requests have a second row, with another context.
    rows = [(*row, {"row": str(n)} if n % 4 else None) for n, row in enumerate(rows + rows[::5])]
    stored_rows = [row for n, row in enumerate(rows) if row[1].date() < changed_day or n % 3]
    stored_partial_labels, stored_labels = run_kernel(
        {"events": build_events(stored_rows)}, LabelWindow.cover_from(through), SETTINGS
    )
    summaries = {day: summarize_day(part) for day, part in split_by_day(stored_partial_labels)}
    days = {day: DayStats(last_request_us=part.last_request_us) for day, part in summaries.items()}

    window = find_label_window(changed_day, through, days, SETTINGS, "UTC")
    events = build_events(rows)
    tables = {
        "events": select_days(events, window.events_from - timedelta(days=1), get_day(99)),
        "searches": select_days(stored_partial_labels, window.searches_from, window.events_from),
        "history": select_days(stored_partial_labels, window.history_from, window.searches_from),
    }
    user_counts = {d: part.user_count for d, part in summaries.items() if d < window.labels_from}
    _, relabelled = run_kernel(tables, window, SETTINGS, user_counts)

    _, expected = run_kernel({"events": events}, LabelWindow.cover_from(through), SETTINGS)
    for actual, first_day, stop_day in (
        (relabelled, window.labels_from, get_day(99)),
        (
            select_days(stored_labels, get_day(0), window.labels_from),
            get_day(0),
            window.labels_from,
        ),
    ):
        assert sort_labels(actual) == sort_labels(select_days(expected, first_day, stop_day))
