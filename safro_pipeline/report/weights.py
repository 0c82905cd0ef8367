"""The report's section on the weights that the policy chooses, with a few example rankings.

An evaluation stores a query only if many users typed it, so no rare query can appear here.
"""

from collections.abc import Sequence

from safro_pipeline.report import charts
from safro_pipeline.report.blocks import (
    Chart,
    ReportBlock,
    ReportSection,
    ReportTable,
    format_interval,
    format_number,
)
from safro_pipeline.report.evaluation import POLICY_NAMES
from training.evaluation.records import Evaluation, ExampleRanking, RankedItems, Segment


def build_weights_section(
    evaluation: Evaluation, objectives: Sequence[str], shows_queries: bool
) -> ReportSection:
    """Return the section with the mean weights, overall and by segment."""
    means = {name: evaluation.offline[name].weights for name in POLICY_NAMES}
    blocks: list[ReportBlock] = [
        [Chart("Mean weights", lambda axes: charts.draw_bars(axes, objectives, means))]
    ]
    if segments := [each for each in evaluation.segments if shows_queries or each.kind != "query"]:
        blocks.append(_build_segment_table(segments, objectives))
    if shows_queries:
        blocks += [_build_ranking_table(ranking, objectives) for ranking in evaluation.rankings]
    return ReportSection("Weights", blocks)


def _build_segment_table(segments: list[Segment], objectives: Sequence[str]) -> ReportTable:
    rows = [
        [
            f"“{segment.name}”" if segment.kind == "query" else segment.name,
            f"{segment.searches:,}",
            *(format_number(weight, "z.2f") for weight in segment.weights),
            format_interval(segment.gains.get("satisfaction"), "+.3f"),
        ]
        for segment in segments
    ]
    return ReportTable(
        "The challenger's mean weights by segment",
        ["Segment", "Searches", *objectives, "Gain in satisfaction"],
        rows,
        shaded=range(2, 2 + len(objectives)),
    )


def _build_ranking_table(ranking: ExampleRanking, objectives: Sequence[str]) -> ReportTable:
    old_items, new_items = ranking.incumbent.items, ranking.challenger.items

    def format_weights(ranked: RankedItems) -> str:
        weights = zip(objectives, ranked.weights, strict=True)
        return ", ".join(f"{name} {weight:.2g}" for name, weight in weights)

    def format_move(item: str, index: int) -> str:
        if item not in old_items:
            return " (new)"
        rise = old_items.index(item) - index
        return f" ({'up' if rise > 0 else 'down'} {abs(rise)})" if rise else ""

    rows = [
        [str(index + 1), old, new + format_move(new, index)]
        for index, (old, new) in enumerate(zip(old_items, new_items, strict=True))
    ]
    header = [
        "",
        f"Before: {format_weights(ranking.incumbent)}",
        f"After: {format_weights(ranking.challenger)}",
    ]
    return ReportTable(f"One search for “{ranking.query}”", header, rows, prose=True)
