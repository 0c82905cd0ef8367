"""The report's labels section, from the manifest's totals by day."""

from typing import TYPE_CHECKING

import numpy as np

from safro.lake.manifest import SATISFACTION_BINS, DayStats, Manifest
from safro_pipeline.report import charts
from safro_pipeline.report.blocks import (
    Chart,
    ReportSection,
    ReportTable,
    format_number,
)
from safro_pipeline.report.health import get_recent_days

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIN_RATE_SEARCHES = 30
_MIN_HISTOGRAM_SEARCHES = 5 * SATISFACTION_BINS


def build_labels_section(manifest: Manifest) -> ReportSection:
    """Return the section with the totals, daily rates and distribution of the labels."""
    days, all_days = get_recent_days(manifest), list(manifest.days.values())
    if not days:
        return ReportSection("Labels", ["No day is complete yet, so nothing is labelled."])
    daily_rates = [_compute_rates([stats]) for stats in days.values()]
    histogram = np.sum([stats.satisfaction_histogram for stats in all_days], axis=0)

    def draw_rates(axes: Axes) -> None:
        charts.draw_lines(
            axes, list(days), {name: [day[name] for day in daily_rates] for name in daily_rates[0]}
        )
        charts.format_day_axis(axes, list(days))
        axes.set_ylim(0, 1)

    def draw_histogram(axes: Axes) -> None:
        edges = np.arange(SATISFACTION_BINS) / SATISFACTION_BINS
        axes.bar(edges, histogram / histogram.sum(), 0.9 / SATISFACTION_BINS, align="edge")
        axes.set(xlabel="satisfaction", ylabel="share of searches", ylim=0)

    counts = {
        "Searches": sum(stats.searches for stats in all_days),
        "Automated (excluded)": sum(stats.automated for stats in all_days),
        "Labelled": sum(stats.labelled for stats in all_days),
    }
    rates = _compute_rates(all_days)
    totals = ReportTable(
        f"{min(manifest.days)} to {manifest.through}",
        [*counts, *map(str.capitalize, rates)],
        [[*(f"{count:,}" for count in counts.values()), *map(format_number, rates.values())]],
    )
    plots = []
    if sum(rates["reformulated"] is not None for rates in daily_rates) >= charts.MIN_DAYS:
        plots.append(Chart("Daily means", draw_rates))
    if histogram.sum() >= _MIN_HISTOGRAM_SEARCHES:
        plots.append(Chart("Distribution of satisfaction", draw_histogram))
    return ReportSection("Labels", [totals, plots])


def _compute_rates(days: list[DayStats]) -> dict[str, float | None]:
    def sum_field(name: str) -> float:
        return sum(getattr(stats, name) for stats in days)

    def compute_rate(name: str, search_count: float) -> float | None:
        return sum_field(name) / search_count if search_count >= _MIN_RATE_SEARCHES else None

    non_automated = sum_field("searches") - sum_field("automated")
    return {
        "satisfaction": compute_rate("satisfaction_sum", sum_field("labelled")),
        "retained": compute_rate("retained", sum_field("labelled")),
        "reformulated": compute_rate("reformulated", non_automated),
        "quick switch": compute_rate("quick_switches", non_automated),
    }
