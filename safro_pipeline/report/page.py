"""Assembling the HTML report from its sections. It reads only the lake's JSON files."""

from collections.abc import Iterator
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined

from etl.tables.lake import Lake
from safro.fusion_settings import MIN_OBJECTIVES
from safro.lake import layout, storage
from safro.lake.manifest import Manifest
from safro.lake.promotion_state import PromotionState
from safro.lake.records import read_record
from safro_pipeline.analysis.experiment.result import EXPERIMENT_FILE, EXPERIMENT_FORMAT, Readout
from safro_pipeline.analysis.insights.result import read_insights
from safro_pipeline.analysis.study.result import STUDY_FILE, STUDY_FORMAT, Study
from safro_pipeline.comparison.section import build_comparison_overview
from safro_pipeline.comparison.summary import SUMMARY_FILE, SUMMARY_FORMAT, ComparisonSummary
from safro_pipeline.report import study
from safro_pipeline.report.blocks import Finding, ReportBlock, ReportSection, ReportTable
from safro_pipeline.report.charts import render_data_uri
from safro_pipeline.report.evaluation import build_evaluation_section
from safro_pipeline.report.experiment import build_experiment_section
from safro_pipeline.report.health import build_health_section
from safro_pipeline.report.insights import build_insights_section
from safro_pipeline.report.labels import build_labels_section
from safro_pipeline.report.readiness import build_readiness_section
from safro_pipeline.report.rollout import build_rollout_section
from safro_pipeline.report.summary import build_change_table, build_headline, describe_fixed_vector
from safro_pipeline.report.training import build_training_section
from safro_pipeline.report.weights import build_weights_section
from safro_pipeline.run_record import Run, RunRegistry
from safro_pipeline.settings import resolve_settings

_NO_RUN_HEADLINE = Finding("unsure", "The lake has labels, and no evaluated policy yet.")


def write_report(lake: Lake) -> str:
    """Write the page into the lake, and return its location."""
    manifest, registry = lake.read_manifest(), RunRegistry(lake.location)
    runs, state = registry.list_runs(), registry.read_promotion_state()
    run = next((run for run in reversed(runs) if run.evaluation), None)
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
        headline=_choose_headline(run, state),
        header_blocks=_build_header_blocks(run, state, manifest),
        through=manifest.through,
        written=datetime.now(UTC),
        sections=list(_build_sections(lake, run, runs, state)),
        render_chart=render_data_uri,
    )
    location = lake.get_path(layout.REPORT_FILE)
    storage.write_bytes(location, page.encode())
    return location


def _choose_headline(run: Run | None, state: PromotionState) -> Finding:
    if run is None:
        return _NO_RUN_HEADLINE
    # What users did outranks the off-policy estimate that came before it.
    event_types = {change.how for change in state.changes if change.run_id == run.run_id}
    if event_types and run.run_id not in state.referenced_run_ids:
        return Finding("bad", "The new policy was served and then withdrawn.")
    if "rollout" in event_types and run.run_id == state.promoted:
        return Finding("good", "The new policy was better as a canary, and is promoted.")
    return build_headline(run)


def _build_sections(
    lake: Lake, run: Run | None, runs: list[Run], state: PromotionState
) -> Iterator[ReportSection]:
    if rollout := build_rollout_section(lake, state):
        yield rollout
    yield build_insights_section(read_insights(lake.location))
    yield build_health_section(lake.location, lake.read_manifest())
    if readiness := build_readiness_section(lake.read_manifest()):
        yield readiness
    yield build_labels_section(lake.read_manifest())
    yield _build_study_section(lake)
    if run and run.evaluation:
        yield build_training_section(run, runs, state)
        yield build_evaluation_section(run)
        yield build_weights_section(run.evaluation, run.settings.fusion.objectives)
    if summary := read_record(ComparisonSummary, lake.get_path(SUMMARY_FILE), SUMMARY_FORMAT):
        yield build_comparison_overview(summary)
    if readout := read_record(Readout, lake.get_path(EXPERIMENT_FILE), EXPERIMENT_FORMAT):
        yield build_experiment_section(readout)


def _build_header_blocks(
    run: Run | None, state: PromotionState, manifest: Manifest
) -> list[ReportBlock]:
    if run is None or run.evaluation is None:
        if len(manifest.objectives) < MIN_OBJECTIVES:
            return ["Training one needs a log with each search's candidates and their scores."]
        return ["`safro train` trains one."]
    if state.promoted == run.run_id:
        served = f"It is being served, as run {run.run_id}."
    elif state.canary == run.run_id:
        served = f"It is being tested as the canary, run {run.run_id}."
    elif state.promoted:
        served = f"It is not being served: run {state.promoted} is."
    else:
        served = "It is not being served: the production weights are."
    if state.held:
        served += " A rollback holds automatic promotion until `safro rollback --lift`."
    if run.through != manifest.through:
        served += f" It was trained and evaluated on labels through {run.through}."
    evaluation = run.evaluation
    return [
        served,
        build_change_table(evaluation),
        evaluation.reason,
        *evaluation.blockers,
        *describe_fixed_vector(evaluation),
    ]


def _build_study_section(lake: Lake) -> ReportSection:
    result = read_record(Study, lake.get_path(STUDY_FILE), STUDY_FORMAT)
    if result is None:
        return ReportSection(study.TITLE, ["Not studied yet. `safro study` needs only the labels."])
    if result.labels != resolve_settings(lake.read_manifest(), {}).labels.model_dump(mode="json"):
        return ReportSection(
            study.TITLE, ["The label's settings have changed. Run `safro study` again."]
        )
    return study.build_study_section(result)
