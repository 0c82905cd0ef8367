"""The report's section on the challenger against the incumbent."""

from typing import TYPE_CHECKING

from safro.lake.promotion_state import PromotionState
from safro_pipeline.report.blocks import (
    Chart,
    ReportBlock,
    ReportSection,
    ReportTable,
    format_interval,
    format_number,
)
from safro_pipeline.report.charts import COLOURS
from safro_pipeline.report.summary import (
    build_advice_blocks,
    build_change_table,
    build_headline,
    describe_fixed_vector,
    describe_target,
)
from safro_pipeline.run_record import Run
from training.evaluation.records import (
    Evaluation,
    FusionDiagnostics,
    OutcomeEstimates,
    TradeoffPoint,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

POLICY_NAMES = ("incumbent", "challenger")
_OUTCOME_TITLES = {"satisfaction": "satisfaction (the target)", "label": "the stored label"}


def build_evaluation_section(run: Run, state: PromotionState) -> ReportSection:
    """Return the section with the evidence behind the verdict of the evaluated `run`."""
    evaluation = run.evaluation
    assert evaluation
    # The overview has the verdict if no model was ever served, and a served run's online result.
    served = {event.run_id for event in state.changes} - {None}
    blocks: list[ReportBlock] = [build_headline(run)] if served and run.run_id not in served else []
    blocks += [
        f"Run {run.run_id}, on {evaluation.searches:,} searches of {evaluation.users:,} users on "
        f"whom it was not trained. The incumbent is {evaluation.incumbent}.",
        build_change_table(evaluation),
        " ".join([evaluation.reason, *evaluation.blockers]),
        *describe_fixed_vector(evaluation),
        describe_target(run),
        *evaluation.warnings,
    ]
    if test := evaluation.test:
        blocks.append(
            f"This is test {test.number} against this incumbent in 30 days, at a one-sided "
            f"significance level of {test.level:.2%}. At that level the gain in satisfaction is "
            f"between {test.low:+.4f} and {test.high:+.4f}."
        )
    if evaluation.tradeoff:
        blocks.append(_build_tradeoff_charts(evaluation))
    blocks += build_advice_blocks(evaluation.advice)
    if evaluation.estimates:
        blocks.append(_build_estimates_table(evaluation.estimates))
    blocks += [_build_offline_table(evaluation), _build_diagnostics_table(evaluation.diagnostics)]
    return ReportSection("Challenger against incumbent", blocks)


def _build_tradeoff_charts(evaluation: Evaluation) -> list[Chart]:
    points = evaluation.tradeoff

    def draw_gain(axes: Axes) -> None:
        axes.plot([point.gain for point in points], marker="o", label="best policy")
        if fixed := evaluation.best_fixed:
            label = "best fixed vector, at the current limits"
            axes.axhline(fixed.gain, color=COLOURS[1], linestyle="--", linewidth=1, label=label)
            axes.legend()
        axes.axhline(0, color="#6b7280", linewidth=0.8)
        axes.set_ylabel("satisfaction, over production")
        _format_limit_axis(axes, points)

    def draw_changes(axes: Axes) -> None:
        for name in points[0].changes:
            axes.plot([100 * point.changes[name] for point in points], marker=".", label=name)
        axes.axhline(0, color="#6b7280", linewidth=0.8)
        axes.legend(fontsize=8)
        axes.set_ylabel("% change from production")
        _format_limit_axis(axes, points)

    return [
        Chart("Predicted gain against the guardrail limit", draw_gain),
        Chart("Predicted guardrail metrics at each limit", draw_changes),
    ]


def _format_limit_axis(axes: Axes, points: list[TradeoffPoint]) -> None:
    labels = [f"{point.limit:.0%}" if point.limit < 1 else "off" for point in points]
    axes.set_xticks(range(len(points)), labels)
    axes.set_xlabel("guardrails.max_loss")


def _build_estimates_table(estimates: dict[str, OutcomeEstimates]) -> ReportTable:
    rows = [
        [
            _OUTCOME_TITLES.get(outcome, outcome),
            format_number(estimate.dr.incumbent.value),
            *(
                format_interval(paired.difference, "+.3f")
                for paired in (estimate.dr, estimate.snips, estimate.ips)
            ),
        ]
        for outcome, estimate in estimates.items()
    ]
    header = ["", "Incumbent", "Doubly robust", "Self-normalised IPS", "IPS"]
    return ReportTable("Change by estimator, with sampling error only", header, rows)


def _build_offline_table(evaluation: Evaluation) -> ReportTable:
    policies = [evaluation.offline[name] for name in POLICY_NAMES]
    metrics = {
        "Share of lists with a relevance violation": [p.violations for p in policies],
        "Satisfaction predicted by the reward model": [p.reward_model for p in policies],
        "Satisfaction predicted by the outcome model": [p.judge for p in policies],
        **{f"NDCG of {name}": [p.ndcg[name] for p in policies] for name in policies[0].ndcg},
    }
    rows = [[title, *(f"{value:.4f}" for value in values)] for title, values in metrics.items()]
    if overlap := evaluation.overlap:
        sizes = (f"{overlap[name].effective_size:,.0f}" for name in POLICY_NAMES)
        rows.append(["Effective sample size", *sizes])
    return ReportTable("Offline metrics", ["", *map(str.capitalize, POLICY_NAMES)], rows)


def _build_diagnostics_table(diagnostics: FusionDiagnostics) -> ReportTable:
    spread = ", ".join(f"{name} {share:.0%}" for name, share in diagnostics.score_spread.items())
    rows = [
        [
            "Logged weights reproduce the logged order",
            format_number(diagnostics.replay_rate, ".1%"),
        ],
        [f"Distinct lists from {diagnostics.actions} actions", f"{diagnostics.distinct_lists:.1f}"],
        ["Overlap of an action's list with the incumbent's", f"{diagnostics.list_overlap:.0%}"],
        ["Lists that the challenger changes", f"{diagnostics.changed_lists:.0%}"],
        ["Each objective's share of the spread in scores", spread],
    ]
    return ReportTable("Fusion diagnostics", ["", "On test searches"], rows)
