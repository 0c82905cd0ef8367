"""Assembling the HTML report from its sections. It reads only the lake's JSON files."""

from collections.abc import Iterator
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined

from safro.lake import layout, storage
from safro.lake.records import read_record
from safro_pipeline.analysis.experiment.result import EXPERIMENT_FILE, EXPERIMENT_FORMAT, Readout
from safro_pipeline.analysis.insights.result import read_insights
from safro_pipeline.analysis.study.result import STUDY_FILE, STUDY_FORMAT, Study
from safro_pipeline.comparison.section import build_comparison_overview
from safro_pipeline.comparison.summary import SUMMARY_FILE, SUMMARY_FORMAT, ComparisonSummary
from safro_pipeline.context import StepContext
from safro_pipeline.report import study
from safro_pipeline.report.blocks import Finding, ReportSection, ReportTable
from safro_pipeline.report.charts import render_data_uri
from safro_pipeline.report.evaluation import build_evaluation_section
from safro_pipeline.report.experiment import build_experiment_section
from safro_pipeline.report.health import build_health_section
from safro_pipeline.report.insights import build_insights_section
from safro_pipeline.report.labels import build_labels_section
from safro_pipeline.report.overview import Overview, build_overview
from safro_pipeline.report.readiness import build_readiness_section
from safro_pipeline.report.rollout import build_rollout_section, list_evidence
from safro_pipeline.report.training import build_training_section
from safro_pipeline.report.weights import build_weights_section
from safro_pipeline.run_record import Run, RunRegistry
from safro_pipeline.steps.status import read_status

_TONE_ORDER = ("bad", "unsure", "good")


def write_report(context: StepContext) -> str:
    """Write the page into the lake, and return its location."""
    context.reload_manifest()
    lake, state, status = context.lake, context.promotion_state, read_status(context)
    runs = RunRegistry(lake.location).list_runs()
    insights = build_insights_section(read_insights(lake.location))
    sections = list(_build_sections(context, runs, insights))
    if status.objectives or runs:
        overview = build_overview(status, state, runs, list_evidence(lake, state))
    else:
        labelled = Finding("unsure", f"{status.searches:,} searches are labelled.")
        overview = Overview(next(iter(_sort_findings([insights])), labelled), [])
    templates = Environment(
        loader=PackageLoader("safro_pipeline.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
    )
    templates.tests |= {
        "finding": lambda block: isinstance(block, Finding),
        "table": lambda block: isinstance(block, ReportTable),
    }
    page = templates.get_template("page.html").render(
        overview=overview,
        status=status,
        findings=[each for each in _sort_findings(sections) if each != overview.headline],
        written=datetime.now(UTC),
        sections=sections,
        render_chart=render_data_uri,
    )
    location = lake.get_path(layout.REPORT_FILE)
    storage.write_bytes(location, page.encode())
    return location


def _sort_findings(sections: list[ReportSection]) -> list[Finding]:
    findings = (finding for section in sections for finding in section.findings)
    return sorted(findings, key=lambda finding: _TONE_ORDER.index(finding.tone))


def _build_sections(
    context: StepContext, runs: list[Run], insights: ReportSection
) -> Iterator[ReportSection]:
    lake, manifest, state = context.lake, context.manifest, context.promotion_state
    if rollout := build_rollout_section(lake, state):
        yield rollout
    yield insights
    yield build_health_section(lake.location, manifest)
    if readiness := build_readiness_section(manifest):
        yield readiness
    yield build_labels_section(manifest)
    yield _build_study_section(context)
    run = next((run for run in reversed(runs) if run.evaluation), None)
    if run and run.evaluation:
        yield build_training_section(run, runs, state)
        yield build_evaluation_section(run, state)
        # After `forget`, too few users may be left of those who typed the run's queries.
        shows_queries = run.examples_version not in manifest.expired
        yield build_weights_section(run.evaluation, run.settings.fusion.objectives, shows_queries)
    if summary := read_record(ComparisonSummary, lake.get_path(SUMMARY_FILE), SUMMARY_FORMAT):
        yield build_comparison_overview(summary)
    if readout := read_record(Readout, lake.get_path(EXPERIMENT_FILE), EXPERIMENT_FORMAT):
        yield build_experiment_section(readout)


def _build_study_section(context: StepContext) -> ReportSection:
    result = read_record(Study, context.lake.get_path(STUDY_FILE), STUDY_FORMAT)
    if result is None:
        return ReportSection(study.TITLE, ["Not studied yet. `safro study` needs only the labels."])
    if result.labels != context.settings.labels.model_dump(mode="json"):
        return ReportSection(
            study.TITLE, ["The label's settings have changed. Run `safro study` again."]
        )
    section = study.build_study_section(result)
    if result.verdict == "inconclusive":  # the log is too small for the tables and the charts
        return ReportSection(
            study.TITLE, [*section.findings, "`safro study` prints the estimates."]
        )
    return section
