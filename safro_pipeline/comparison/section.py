"""The comparison as tables, for the terminal and the report."""

from collections.abc import Iterator, Mapping
from functools import partial

from matplotlib.axes import Axes

from safro.statistics.intervals import Interval
from safro_pipeline.comparison.summary import REFERENCE, ComparisonSummary
from safro_pipeline.report.blocks import MISSING, Chart, ReportSection, ReportTable, format_interval
from training.comparison.variants import VARIANTS

HEADINGS = {
    "reward_model": "Reward model",
    "judge": "Judge",
    "off_policy_satisfaction": "Off-policy",
    "simulated_retention": "Simulated retention",
    "true_satisfaction": "True satisfaction",
    "true_retention": "True retention",
    "share_of_gain": "Share of gain",
}
_TITLE = "Comparison of methods"


def build_comparison_section(summary: ComparisonSummary) -> ReportSection:
    """Return every table, for the terminal."""
    outcomes = _get_outcome_columns(summary)
    ndcgs = {m: m.removeprefix("ndcg:") for m in summary.means[REFERENCE] if m.startswith("ndcg:")}
    tables = [
        _build_table("Satisfaction and retention", summary.means, outcomes, "z.3f"),
        *_build_guardrail_tables(summary, list(summary.means)),
        _build_table("NDCG of each objective", summary.means, ndcgs, ".3f"),
        _build_table(
            f"Differences from {REFERENCE}, paired by seed",
            summary.differences,
            outcomes | {"ndcg": "Mean NDCG"},
            "+z.3f",
        ),
    ]
    return ReportSection(
        _TITLE, [*_describe_comparison(summary), *tables, *_build_claim_tables(summary)]
    )


def build_comparison_overview(summary: ComparisonSummary) -> ReportSection:
    """Return the methods without their ablations and sweeps, for the report."""
    names, outcomes = _list_methods(summary), _get_outcome_columns(summary)

    def draw_means(metric: str, axes: Axes) -> None:
        values, margins = summary.get_points(names, metric)
        axes.errorbar(values, names, xerr=margins, fmt="o", markersize=3.5)
        axes.invert_yaxis()

    charts = [
        Chart(caption, partial(draw_means, metric))
        for metric, caption in (("judge", "Satisfaction, by the judge"), ("ndcg", "Mean NDCG"))
    ]
    means = {name: summary.means[name] for name in names}
    table = _build_table("Satisfaction and retention", means, outcomes, "z.3f")
    footnote = "`safro compare` also prints NDCG by objective, paired differences and the sweeps."
    return ReportSection(
        _TITLE,
        [
            *_describe_comparison(summary),
            charts,
            table,
            *_build_guardrail_tables(summary, names),
            *_build_claim_tables(summary),
            footnote,
        ],
    )


def _list_methods(summary: ComparisonSummary) -> list[str]:
    return [name for name in summary.means if VARIANTS[name].group == "methods"]


def _get_outcome_columns(summary: ComparisonSummary) -> dict[str, str]:
    return {metric: name for metric, name in HEADINGS.items() if metric in summary.means[REFERENCE]}


def _describe_comparison(summary: ComparisonSummary) -> Iterator[str]:
    differences = {
        n: summary.differences[n]["judge"] for n in _list_methods(summary) if n != REFERENCE
    }
    worse_count = sum(difference.high < 0 for difference in differences.values())
    better = [
        f"{name} ({difference.value:+.3f})"
        for name, difference in differences.items()
        if difference.low > 0
    ]
    yield (
        f"By the judge, the default is significantly better than {worse_count} of the "
        f"{len(differences)} other methods. Significantly better than the default: "
        f"{', '.join(better) or 'none'}."
    )
    yield (
        f"{summary.searches:,} searches through {summary.through}, measured on test users. Each "
        f"value is the mean of {summary.seeds} seeds. Its 95% interval shows how training varies "
        "on this log, not how another log would differ."
    )
    if limits := [f"{name} {limit:.1%}" for name, limit in summary.limits.items() if limit < 1]:
        yield (
            f"Every policy but paper-unconstrained is trained to lose at most: {', '.join(limits)}."
        )
    if "off_policy_satisfaction" not in summary.means[REFERENCE]:
        yield "The log has too little exploration for an off-policy estimate."


def _build_guardrail_tables(summary: ComparisonSummary, names: list[str]) -> Iterator[ReportTable]:
    columns = {
        metric: heading
        for name in summary.limits
        for metric, heading in [(f"change:{name}", name), (f"true_change:{name}", f"True {name}")]
        if metric in summary.means[REFERENCE]
    }
    if columns:
        means = {name: summary.means[name] for name in names}
        yield _build_table("Change in each guardrail metric", means, columns, "+z.1%")


def _build_claim_tables(summary: ComparisonSummary) -> Iterator[ReportTable]:
    if rows := [[c.words, c.ruling, format_interval(c.margin, "+.4f")] for c in summary.claims]:
        yield ReportTable("The paper's claims", ["Claim", "Result", "Margin in its favour"], rows)


def _build_table(
    caption: str,
    rows_by_variant: Mapping[str, Mapping[str, Interval]],
    columns: dict[str, str],
    spec: str,
) -> ReportTable:
    def format_cell(interval: Interval | None) -> str:
        if interval is None:
            return MISSING
        return f"{interval.value:{spec}} ±{interval.high - interval.value:{spec.lstrip('+')}}"

    rows = [
        [name, *(format_cell(row.get(metric)) for metric in columns)]
        for name, row in rows_by_variant.items()
    ]
    return ReportTable(caption, ["Policy", *columns.values()], rows)
