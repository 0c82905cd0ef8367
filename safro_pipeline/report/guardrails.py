"""The table of guardrails in a comparison of two arms, for experiments and rollouts."""

from collections.abc import Iterable

from safro.statistics.metrics import get_feedback_metrics
from safro_pipeline.analysis.experiment.result import ArmComparison
from safro_pipeline.analysis.sequential.results import Assessment, GuardrailCheck
from safro_pipeline.report.blocks import MISSING, ReportTable, format_interval, format_number

CHECK_HEADER = ("Limit", "max_risk", "Status")


def build_guardrail_table(
    caption: str, objectives: Iterable[str], result: Assessment | ArmComparison
) -> ReportTable:
    """Return a row for each of `objectives`, with or without a limit."""
    rows = []
    for objective in objectives:
        metrics, check = get_feedback_metrics(objective), result.guardrails.get(objective)
        effects = (result.metrics.get(metric.name) for metric in metrics.amounts)
        changes = [format_interval(e.relative if e else None, "+.1%") for e in effects]
        rate = result.metrics.get(metrics.match_rate.name)
        rates = f"{rate.control:.1%}, {rate.treatment:.1%}" if rate else MISSING
        rows.append([objective, *changes, rates, *format_check(check)])
    header = ["Objective", "Per search", "Per assigned user", "Matched: control, treated"]
    return ReportTable(caption, [*header, *CHECK_HEADER], rows)


def format_check(check: GuardrailCheck | None) -> list[str]:
    """Return the cells of CHECK_HEADER, with losses as signed changes."""
    if not check:
        return [MISSING, MISSING, "no guardrail"]
    losses = (loss and -check.direction * loss for loss in (check.limit, check.max_risk))
    return [*(format_number(loss, "+.1%") for loss in losses), check.status]
