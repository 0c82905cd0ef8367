"""Drawing charts with matplotlib, as SVG images that are embedded in the page."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any

import numpy as np

from safro.statistics.intervals import Interval
from safro_pipeline.report.blocks import Chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MIN_DAYS = 3  # of a chart by day; fewer show no trend
COLOURS = ["#2563a8", "#d9822b", "#2e8b62", "#8a5fb0", "#c23b3b", "#6b7280", "#1b9aaa", "#a0762c"]
STYLE = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.w_pad": 0.1,  # the browser's text may be a little larger
    "font.size": 9,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "safro",  # the same lake gives the same images
    "text.parse_math": False,  # an objective's name is text, whatever it holds
}


def render_data_uri(chart: Chart) -> str:
    """Return `chart` as an SVG data URI."""
    from matplotlib import style
    from matplotlib.figure import Figure

    svg = io.BytesIO()
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(4.4, 2.5), layout="constrained")
        chart.draw(figure.subplots())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def draw_lines(axes: Axes, x: Sequence[Any], series: Mapping[str, Sequence[float | None]]) -> None:
    """Draw one line for each of `series`, with a gap where a value is None."""
    for name, values in series.items():
        axes.plot(x, np.array(values, float), marker=".", markersize=4, label=name)
    _draw_legend(axes, series)


def draw_bars(axes: Axes, names: Sequence[str], series: Mapping[str, Sequence[float]]) -> None:
    """Draw a group of bars for each of `names`, with one bar for each of `series`."""
    width, positions = 0.8 / len(series), np.arange(len(names))
    for index, (name, values) in enumerate(series.items()):
        axes.bar(positions + (index + 0.5) * width - 0.4, values, width, label=name)
    axes.set_xticks(positions, names, rotation=30 if sum(map(len, names)) > 50 else 0)
    _draw_legend(axes, series)


def draw_band(axes: Axes, x: Sequence[Any], estimates: Sequence[Interval]) -> None:
    """Draw `estimates` in percent, with their intervals as a band, and a line at zero."""
    value, low, high = 100 * np.array([(e.value, e.low, e.high) for e in estimates]).T
    axes.axhline(0, color="#6b7280", linewidth=0.8)
    axes.fill_between(x, low, high, alpha=0.2, linewidth=0)
    axes.plot(x, value, marker=".")


def format_day_axis(axes: Axes, days: Sequence[date]) -> None:
    """Set date limits and ticks. By default one day would span years, and a few show hours."""
    from matplotlib.dates import AutoDateLocator, DateFormatter, date2num

    first, last = date2num([days[0], days[-1]])
    margin = max(0.7, (4 - (last - first)) / 2)
    locator = AutoDateLocator(minticks=3, maxticks=6, interval_multiples=False)
    axes.set_xlim(first - margin, last + margin)
    axes.xaxis.set(major_locator=locator, major_formatter=DateFormatter("%b %d"))


def _draw_legend(axes: Axes, series: Mapping[str, Any]) -> None:
    if len(series) > 1:
        axes.legend(loc=(0, 1.02), ncols=4, fontsize=8, handlelength=1, columnspacing=0.9)
