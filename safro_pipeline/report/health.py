"""The report's data health section: daily volume, row accounting and validation results."""

from collections.abc import Mapping
from datetime import date, timedelta
from typing import TYPE_CHECKING

import numpy as np

from expectations.results import ExpectationResult, ValidationRecord, read_validation
from safro.lake.manifest import DayStats, Manifest
from safro_pipeline.report import charts
from safro_pipeline.report.blocks import (
    Chart,
    Finding,
    ReportBlock,
    ReportSection,
    ReportTable,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_PLOTTED_DAYS = 180
_MAX_LISTED_DAYS = 10
_STAGES = ("label", "examples", "check")
_MAX_FAILURE_FINDINGS = 3
_LATE_ROWS_ADVICE = "Look for a late or repeated file, and run `safro label` on it."
# By a word in the name of a drift check.
_DRIFT_ADVICE = {
    "score": "Fix the ranker, or run `safro accept SCORE --day DAY` if it was rescaled on purpose.",
    "reject": "Read the reasons in `safro export rejects`.",
    "feedback": "Check that feedback rows carry the logged `search_id`.",
    "reformulation": "See which queries and segments got worse, in `safro insights`.",
    "retention": "Check that the log's user ids have kept their form.",
}


def get_recent_days(manifest: Manifest) -> dict[date, DayStats]:
    """Return the totals of the days to plot, including days with no search."""
    if not manifest.days or not manifest.through:
        return {}
    count = min(_MAX_PLOTTED_DAYS, (manifest.through - min(manifest.days)).days + 1)
    days = (manifest.through - timedelta(days=age) for age in reversed(range(count)))
    return {day: manifest.days.get(day, DayStats(thin=True)) for day in days}


def build_health_section(lake: str, manifest: Manifest) -> ReportSection:
    """Return the section for the lake at `lake`."""
    records = {stage: record for stage in _STAGES if (record := read_validation(lake, stage))}
    blocks: list[ReportBlock] = [*_summarize_validation(records, manifest)]
    if (failures := _build_failure_table(records)).rows:
        blocks.append(failures)
    if len(days := get_recent_days(manifest)) >= charts.MIN_DAYS:
        blocks.append([_build_daily_chart(days, "searches"), _build_daily_chart(days, "users")])
    if thin_days := [str(day) for day, stats in days.items() if stats.thin]:
        unlisted_count = len(thin_days) - _MAX_LISTED_DAYS
        blocks.append(
            "Thin days (shaded red) have too few users to measure retention: "
            + ", ".join(thin_days[-_MAX_LISTED_DAYS:])
            + (f" and {unlisted_count} earlier." if unlisted_count > 0 else ".")
        )
    if manifest.ingest:
        blocks.append(_build_accounting_table(manifest))
    if (log := manifest.ingest.get("log")) and log.outcomes:
        header = [outcome.capitalize() for outcome in log.outcomes]
        counts = [f"{count:,}" for count in log.outcomes.values()]
        blocks.append(ReportTable("Kept log rows, by outcome", header, [counts]))
    if (match_rate := manifest.feedback_match_rate) is not None:
        blocks.append(f"{match_rate:.1%} of the feedback rows were attributed to a request.")
    if records:
        blocks.append(_build_validation_table(records))
    if "check" in records:
        blocks.append("Data Docs, at `quality/docs/index.html` in the lake, list every check.")
    return ReportSection("Data health", blocks)


def _summarize_validation(
    records: Mapping[str, ValidationRecord], manifest: Manifest
) -> list[Finding]:
    """Return a finding for each of the first failed checks, critical ones first, or else one."""
    failures = [
        _describe_failure(stage, result)
        for stage, record in records.items()
        for result in record.results
        if not result.success
    ]
    if failures:
        return sorted(failures, key=lambda finding: finding.tone != "bad")[:_MAX_FAILURE_FINDINGS]
    if "check" not in records or records["check"].through != manifest.through:
        return [Finding("unsure", "`safro check` has not yet tested the newest day for drift.")]
    return [Finding("good", "The data passed every quality check.")]


def _describe_failure(stage: str, result: ExpectationResult) -> Finding:
    if result.name == "is_not_thin":
        text = f"The newest day has far fewer users than usual. {_LATE_ROWS_ADVICE}"
    elif result.table == "newest_day":
        metric = ", ".join(result.columns)
        advice = (text for word, text in _DRIFT_ADVICE.items() if word in metric)
        text = (
            f"`{metric}` has drifted: {result.describe_outcome()}. "
            f"{next(advice, _LATE_ROWS_ADVICE)}"
        )
    else:
        command = "train" if stage == "examples" else stage
        text = (
            f"`{result.table}` failed the check `{result.name}`: {result.describe_outcome()}. "
            f"Correct the rows or the expectation, and run `safro {command}` again."
        )
    return Finding("bad" if result.is_critical else "unsure", text)


def _build_failure_table(records: Mapping[str, ValidationRecord]) -> ReportTable:
    rows = [
        [stage, result.table, result.name, ", ".join(result.columns), result.describe_outcome()]
        for stage, record in records.items()
        for result in record.results
        if not result.success
    ]
    return ReportTable(
        "Failed checks", ["Gate", "Table", "Check", "Columns", "Outcome"], rows, True
    )


def _build_daily_chart(days: dict[date, DayStats], field: str) -> Chart:
    def draw_bars(axes: Axes) -> None:
        axes.bar(np.array(list(days)), [getattr(stats, field) for stats in days.values()])
        for day in (day for day, stats in days.items() if stats.thin):
            center = axes.convert_xunits(day)
            axes.axvspan(center - 0.5, center + 0.5, color="#c23b3b", alpha=0.2, linewidth=0)
        axes.yaxis.set_major_formatter("{x:,.10g}")
        charts.format_day_axis(axes, list(days))

    return Chart(f"{field.capitalize()} per day", draw_bars)


def _build_accounting_table(manifest: Manifest) -> ReportTable:
    rows = [
        [
            name,
            *(f"{count:,}" for count in (counts.read, counts.kept, counts.duplicate)),
            ", ".join(f"{count:,} {reason}" for reason, count in counts.rejected.items()) or "0",
        ]
        for name, counts in manifest.ingest.items()
    ]
    header = ["Input", "Read", "Kept", "Duplicate", "Rejected"]
    return ReportTable("Input rows of the last run", header, rows)


def _build_validation_table(records: Mapping[str, ValidationRecord]) -> ReportTable:
    rows = [
        [
            stage,
            f"{record.at:%Y-%m-%d %H:%M}",
            str(record.through),
            f"{sum(result.success for result in record.results)} of {len(record.results)}",
        ]
        for stage, record in records.items()
    ]
    header = ["Gate", "Last run (UTC)", "Through", "Checks passed"]
    return ReportTable("Quality gates", header, rows)
