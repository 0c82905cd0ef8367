"""The A/B readout, for the report and for the terminal."""

from typing import TYPE_CHECKING

from safro.statistics.metrics import LABEL_METRICS, get_feedback_metrics
from safro_pipeline.analysis.experiment.result import LAST_DAYS, WATCH_TIME, ArmComparison, Readout
from safro_pipeline.report import charts
from safro_pipeline.report.blocks import (
    MISSING,
    Chart,
    Finding,
    ReportBlock,
    ReportSection,
    ReportTable,
    Tone,
    compute_share,
    format_interval,
    format_number,
)
from safro_pipeline.report.guardrails import build_guardrail_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TONES: dict[str, Tone] = {"better": "good", "worse": "bad", "invalid": "bad"}


def build_experiment_section(readout: Readout) -> ReportSection:
    """Return the verdicts, the arms' sizes, and each arm's effects."""
    findings = {c.reason: _TONES.get(c.verdict, "unsure") for c in readout.comparisons}
    blocks: list[ReportBlock] = [
        *(Finding(tone, reason) for reason, tone in findings.items()),
        _describe_method(readout),
        _build_arms_table(readout),
    ]
    if readout.exposure_periods:
        blocks.append(_build_periods_table(readout))
    for comparison in readout.comparisons:
        if comparison.metrics:
            blocks.append(_build_effects_table(comparison, readout))
        if readout.objectives:
            caption = f"Guardrails of {comparison.arm}"
            blocks.append(build_guardrail_table(caption, readout.objectives, comparison))
        if comparison.retention_gap:
            blocks.append([_build_gap_chart(comparison)])
    return ReportSection("A/B test", blocks)


def build_gap_table(comparison: ArmComparison) -> ReportTable:
    """Return the daily retention gap as a table, for a terminal."""
    rows = [
        [str(day), format_interval(gap, "+.4f")] for day, gap in comparison.retention_gap.items()
    ]
    return ReportTable(f"Retention gap of {comparison.arm}", ["Day", "Difference"], rows)


def _describe_method(readout: Readout) -> str:
    text = (
        f"{readout.start} to {readout.end}, with baselines frozen at the start. The primary metric "
        f"is {readout.primary_metric}. "
    )
    if readout.format_version == 1:
        return text + "Intervals are 95%, over users, and valid for a single look."
    return text + (
        f"{sum(readout.users_found.values()):,} of {sum(readout.sample_ratio.users.values()):,} "
        f"assigned users were found in the log, and {readout.users_in_several_arms:,} are in "
        "several arms. Differences are adjusted by CUPED. Their 95% intervals are over users, and "
        "stay valid under daily looks."
    )


def _build_arms_table(readout: Readout) -> ReportTable:
    ratio = readout.sample_ratio
    rows = [
        [
            arm,
            f"{count:,}",
            f"{ratio.expected_shares[arm]:.1%}",
            format_number(readout.users_found.get(arm), ","),
        ]
        for arm, count in ratio.users.items()
    ]
    header = ["Arm", "Users", "Intended", "Found"]
    return ReportTable(f"Sample ratio (p = {ratio.p_value:.4f})", header, rows)


def _build_periods_table(readout: Readout) -> ReportTable:
    rows = [
        [str(day), *(f"{count:,}" for count in counts.values())]
        for day, counts in readout.exposure_periods.items()
    ]
    caption = "The split changed, so users are compared within these exposure periods"
    return ReportTable(caption, ["First exposed from", *readout.sample_ratio.users], rows)


def _build_effects_table(comparison: ArmComparison, readout: Readout) -> ReportTable:
    amounts = (m for name in readout.objectives for m in get_feedback_metrics(name).amounts)
    titles = {metric.name: metric.title for metric in (*LABEL_METRICS, *amounts)}
    if readout.format_version == 1:
        titles[WATCH_TIME] = "Watch time per assigned user-day"
    last_days = comparison.last_days
    rows = [
        [
            title,
            format_number(effect.control, ".4f"),
            format_number(effect.treatment, ".4f"),
            format_interval(effect.difference, "+.4f"),
            format_number(compute_share(effect.difference.value, abs(effect.control)), "+.1%"),
            format_interval(last_days[name].difference, "+.4f") if name in last_days else MISSING,
        ]
        for name, title in titles.items()
        if (effect := comparison.metrics.get(name))
    ]
    arms = [readout.control, comparison.arm]
    header = ["", *arms, "Difference", "Relative", f"Last {LAST_DAYS} days"]
    return ReportTable(f"{comparison.arm} against {readout.control}", header, rows)


def _build_gap_chart(comparison: ArmComparison) -> Chart:
    def draw_gap(axes: Axes) -> None:
        days = list(comparison.retention_gap)
        charts.draw_band(axes, days, list(comparison.retention_gap.values()))
        charts.format_day_axis(axes, days)

    return Chart(f"Retention gap of {comparison.arm}, in points", draw_gap)
