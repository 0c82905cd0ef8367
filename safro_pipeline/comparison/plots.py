"""The comparison's plots, as PNG files."""

import io
from collections.abc import Callable, Mapping
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure

from safro.lake import storage
from safro_pipeline.comparison.section import HEADINGS
from safro_pipeline.comparison.summary import REFERENCE, ComparisonSummary
from safro_pipeline.report.charts import COLOURS, STYLE
from training.comparison.variants import ENGAGEMENT_WEIGHTS, ENTROPIES, GROUP_SIZES, VARIANTS

_LABELS = HEADINGS | {
    "ndcg": "Mean NDCG",
    "true_clicks": "True clicks per search",
    "off_policy_engagement": "Off-policy engagement",
}


def write_plots(summary: ComparisonSummary, output_directory: str) -> None:
    """Write each plot whose variants were run, and delete older copies of the others."""
    plots: dict[str, tuple[Callable[[ComparisonSummary], Figure], set[str]]] = {
        "methods": (_plot_methods, set()),
        "trade-off": (_plot_trade_off, {*ENGAGEMENT_WEIGHTS.values()}),
        "sweeps": (_plot_sweeps, {*GROUP_SIZES.values(), *ENTROPIES.values()}),
    }
    for name, (plot, required_variants) in plots.items():
        location, png = storage.join_path(output_directory, f"{name}.png"), io.BytesIO()
        if not required_variants <= summary.means.keys():
            storage.delete_path(location)
            continue
        with style.context(["default", STYLE]):
            plot(summary).savefig(png, format="png", dpi=130)
        storage.write_bytes(location, png.getvalue())


def _plot_methods(summary: ComparisonSummary) -> Figure:
    """Return one panel per metric, so that offline and true metrics can be compared."""
    names = [name for name in summary.means if VARIANTS[name].group != "sweeps"]
    metrics = [m for m in ("ndcg", *HEADINGS) if m in summary.means[REFERENCE]]
    metrics = [metric for metric in metrics if metric != "share_of_gain"]
    figure = Figure(figsize=(2 + 1.5 * len(metrics), 1 + 0.22 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(metrics), sharey=True)
    for axes, metric in zip(panels, metrics, strict=True):
        color = COLOURS[2] if metric.startswith("true_") else COLOURS[0]
        values, margins = summary.get_points(names, metric)
        axes.axvline(values[names.index("production")], color=COLOURS[5], linewidth=0.8)
        axes.errorbar(values, names, xerr=margins, fmt="o", markersize=3.5, color=color)
        axes.set_title(_LABELS[metric], fontsize=9)
        axes.locator_params(axis="x", nbins=3)
    panels[0].invert_yaxis()
    return figure


def _plot_trade_off(summary: ComparisonSummary) -> Figure:
    x = _select_metric(summary, "true_clicks", "off_policy_engagement", "ndcg")
    y = _select_metric(summary, "true_satisfaction", "judge")
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    curve = {name: f"{weight}" for weight, name in ENGAGEMENT_WEIGHTS.items()}
    others = ("production", "best-fixed", "ddpg", "rlur", "auro", "paper")
    for labels, line, legend in (
        (curve, "o-", "default, by reward.engagement_weight"),
        ({name: name for name in others if name in summary.means}, "s", "other methods"),
    ):
        (xs, x_margins), (ys, y_margins) = (summary.get_points(list(labels), m) for m in (x, y))
        axes.errorbar(
            xs, ys, y_margins, x_margins, line, markersize=4, elinewidth=0.6, label=legend
        )
        for label, *coordinates in zip(labels.values(), xs, ys, strict=True):
            axes.annotate(label, tuple(coordinates), (4, 4), textcoords="offset points")
    axes.set(xlabel=_LABELS[x], ylabel=_LABELS[y])
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    return figure


def _plot_sweeps(summary: ComparisonSummary) -> Figure:
    metrics = ["ndcg", "reward_model", "simulated_retention", "true_satisfaction"]
    metrics = [metric for metric in metrics if metric in summary.means[REFERENCE]]
    sweeps: dict[str, Mapping[Any, str]] = {"Group size G": GROUP_SIZES, "Entropy": ENTROPIES}
    figure = Figure(figsize=(2.6 * len(metrics), 4.2), layout="constrained")
    panels = figure.subplots(2, len(metrics), sharey="col")
    for row, (setting, names) in zip(panels, sweeps.items(), strict=True):
        for axes, metric in zip(row, metrics, strict=True):
            values, margins = summary.get_points(list(names.values()), metric)
            axes.errorbar([str(value) for value in names], values, margins, fmt="o-", markersize=3)
            axes.set(xlabel=setting, ylabel=_LABELS[metric])
    return figure


def _select_metric(summary: ComparisonSummary, *metrics: str) -> str:
    return next(metric for metric in metrics if metric in summary.means[REFERENCE])
