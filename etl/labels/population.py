"""The label rules that depend on other users: the population baseline and thin days.

Tasks reduce the partial labels (see `KernelResult`) of each day to one DaySummary. The driver adds
the calendar, which gives the DayContext with which tasks complete the labels.
"""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import split_by_code, to_integers
from etl.labels.baselines import (
    BaselineHistogram,
    build_baseline_histogram,
    compute_population_baseline,
    select_baselines,
)
from etl.labels.calendar import Calendar
from etl.labels.satisfaction import compute_satisfaction
from etl.schemas import LABELS
from etl.settings import LabelSettings


class DayPart(NamedTuple):
    """Totals of one day's partial labels in one partition of the users."""

    user_count: int
    search_count: int
    byte_count: int
    last_request_us: int
    baselines: BaselineHistogram


class DaySummary(NamedTuple):
    """Totals of one day over all users. Its size does not depend on their number."""

    user_count: int
    search_count: int
    byte_count: int
    last_request_us: int
    population_baseline_s: float


class DayContext(NamedTuple):
    """What a day's labels need to know about all users."""

    population_baseline_s: float  # NaN if too few users have their own baseline
    is_thin: bool
    knows_retention: bool
    is_final: bool


def split_by_day(rows: pa.Table) -> Iterator[tuple[date, pa.Table]]:
    """Yield each `day` of `rows` with its rows, in ascending order of days."""
    for _, day_rows in split_by_code(rows, to_integers(rows["day"])):
        yield day_rows["day"][0].as_py(), day_rows


def summarize_day(partial_labels: pa.Table) -> DayPart:
    """Return the totals of `partial_labels`, which are all of one day."""
    user_baselines = (
        partial_labels["own_baseline_s"].filter(partial_labels["searches"].is_valid()).to_numpy()
    )
    return DayPart(
        user_count=len(user_baselines),
        search_count=partial_labels.num_rows,
        byte_count=partial_labels.nbytes,
        last_request_us=pc.max(partial_labels["last_ts"]).value,
        baselines=build_baseline_histogram(user_baselines),
    )


def merge_day_parts(parts: Iterable[DayPart], settings: LabelSettings) -> DaySummary:
    """Return the summary of one day, from the totals of every partition that has searches on it."""
    user_counts, search_counts, byte_counts, last_requests_us, baselines = zip(*parts, strict=True)
    return DaySummary(
        sum(user_counts),
        sum(search_counts),
        sum(byte_counts),
        max(last_requests_us),
        compute_population_baseline(baselines, settings),
    )


def build_day_contexts(
    summaries: Mapping[date, DaySummary],
    earlier_user_counts: Mapping[date, int],
    through: date,
    settings: LabelSettings,
) -> dict[date, DayContext]:
    """Return the context of each day in `summaries`, given the users of the days before them."""
    user_counts = {day: summary.user_count for day, summary in summaries.items()}
    calendar = Calendar({**earlier_user_counts, **user_counts}, through, settings)
    return {
        day: DayContext(
            summary.population_baseline_s,
            calendar.is_thin(day),
            calendar.has_known_retention(day),
            calendar.is_final(day),
        )
        for day, summary in summaries.items()
    }


def complete_labels(
    partial_labels: pa.Table, context: DayContext, settings: LabelSettings
) -> pa.Table:
    """Return the rows of the table `labels` for `partial_labels`, which are all of one day."""
    user_baselines, gaps_s, reformulated, quick_switch, returned = (
        partial_labels[name].to_numpy()
        for name in ("own_baseline_s", "gap_s", "reformulated", "quick_switch", "returned")
    )
    baselines_s = select_baselines(user_baselines, context.population_baseline_s, settings)
    satisfaction = compute_satisfaction(
        gaps_s, baselines_s, reformulated, quick_switch, returned, settings
    )
    is_unknown = np.full(partial_labels.num_rows, not context.knows_retention)
    fallback = "default" if np.isnan(context.population_baseline_s) else "population"
    completed = {
        "baseline_s": baselines_s,
        "baseline_source": pc.if_else(
            partial_labels["own_baseline_s"].is_valid(), "user", fallback
        ),
        "retained": pa.array(returned, mask=is_unknown),
        "satisfaction": pa.array(satisfaction, mask=is_unknown),
        "final": np.full(partial_labels.num_rows, context.is_final),
    }
    return pa.table(
        {
            name: completed[name] if name in completed else partial_labels[name]
            for name in LABELS.columns
        }
    )
