"""The report's rollout section: the evidence day by day, and the changes of what is served."""

from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from etl.tables.lake import Lake
from safro.lake.promotion_state import PromotionState
from safro.statistics.metrics import (
    ACTIVE_DAYS,
    SATISFACTION,
    RatioMetric,
    get_feedback_metrics,
)
from safro_pipeline.analysis.sequential.descriptions import describe_outliers
from safro_pipeline.report import charts
from safro_pipeline.report.blocks import (
    MISSING,
    Chart,
    Finding,
    ReportBlock,
    ReportSection,
    ReportTable,
    format_interval,
)
from safro_pipeline.report.guardrails import build_guardrail_table
from safro_pipeline.rollout.evidence import RolloutEvidence, find_evidence
from safro_pipeline.rollout.history import describe_event, list_allocation_changes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TESTS = 4
_MAX_CHANGES = 20


def build_rollout_section(lake: Lake, state: PromotionState) -> ReportSection | None:
    """Return the section, or None if no model was ever served or proposed for approval."""
    changes = list_allocation_changes(state)
    if not changes and not state.awaiting_approval:
        return None
    blocks: list[ReportBlock] = []
    if state.awaiting_approval:
        blocks.append(Finding("unsure", f"Run {state.awaiting_approval} awaits `safro promote`."))
    current_salts = {arm.salt for arm in state.allocation.arms} if state.allocation else set()
    for evidence in list_evidence(lake, state):
        for test in (evidence.canary, evidence):
            if test and test.assessments:
                served = state.canary if test.arm == "canary" else state.promoted
                is_current = test.salt in current_salts and test.model == served
                blocks += _build_evidence_blocks(test, is_current)
    if changes:
        rows = [
            [f"{change.at:%Y-%m-%d %H:%M}", str(change.through or MISSING), describe_event(change)]
            for change in changes[::-1][:_MAX_CHANGES]
        ]
        header = ["Time (UTC)", "Labels through", "Change"]
        blocks.append(ReportTable("Changes, newest first", header, rows, prose=True))
    return ReportSection("Rollout", blocks)


def list_evidence(lake: Lake, state: PromotionState) -> list[RolloutEvidence]:
    """Return the evidence of the newest tests that had traffic, those that still run first."""
    arms = [arm for change in state.changes if change.allocation for arm in change.allocation.arms]
    stored = (find_evidence(lake, salt) for salt in dict.fromkeys(a.salt for a in reversed(arms)))
    return list(islice((each for each in stored if each and each.assessments), _MAX_TESTS))


def _build_evidence_blocks(evidence: RolloutEvidence, is_current: bool) -> list[ReportBlock]:
    first, latest = evidence.assessments[0], evidence.assessments[-1]
    objectives = {name: get_feedback_metrics(name) for name in latest.objectives}
    metrics = [SATISFACTION, ACTIVE_DAYS, *(m.per_search for m in objectives.values())]
    limits = {
        objectives[name].per_search: -check.direction * check.limit
        for name, check in latest.guardrails.items()
    }
    rows = [
        [
            metric.title,
            f"{effect.control:.4f}",
            f"{effect.treatment:.4f}",
            format_interval(effect.relative, "+.1%"),
        ]
        for metric in metrics
        if (effect := latest.metrics.get(metric.name))
    ]
    user_counts = " and ".join(f"{count:,}" for count in evidence.user_counts.values())
    caption = (
        f"{evidence.arm.capitalize()} test ({'running' if is_current else 'ended'}): "
        f"{evidence.model} against {evidence.baseline}, {first.day} to {latest.day}"
    )
    if not rows:
        return [f"{caption}. Its arms have {user_counts} users, too few for an estimate."]
    header = ["Metric", evidence.baseline, evidence.model, "Change"]
    guardrails = build_guardrail_table(
        f"Guardrails against {evidence.baseline}", objectives, latest
    )
    return [
        ReportTable(caption, header, rows),
        *([guardrails] if objectives else []),
        *describe_outliers(latest, evidence.model, evidence.baseline),
        f"The arms have {user_counts} users, and {evidence.compliance:.0%} of requests were "
        "served as assigned in the less compliant one. Intervals are 95%, cover all days so far, "
        "and stay valid under daily looks.",
        [
            Chart(
                f"{metric.title}, % change" + (" (dashed: the limit)" if metric in limits else ""),
                partial(_draw_history, evidence, metric, limits.get(metric)),
            )
            for metric in metrics
            if len(evidence.assessments) >= charts.MIN_DAYS
            and (effect := latest.metrics.get(metric.name))
            and effect.relative
        ],
    ]


def _draw_history(
    evidence: RolloutEvidence, metric: RatioMetric, limit: float | None, axes: Axes
) -> None:
    changes = {
        assessment.day: effect.relative
        for assessment in evidence.assessments
        if (effect := assessment.metrics.get(metric.name)) and effect.relative
    }
    charts.draw_band(axes, list(changes), list(changes.values()))
    charts.format_day_axis(axes, list(changes))
    if limit is not None:
        axes.axhline(100 * limit, color="#c23b3b", linewidth=0.8, linestyle="--")
