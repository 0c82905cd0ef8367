"""Running the label study on a lake."""

from etl.jobs.study.cohort import Cohort
from etl.jobs.study.collection import collect_study_sums
from etl.jobs.study.kernel import StudyKernel
from etl.tables.snapshot import LakeSnapshot
from safro.lake import storage
from safro_pipeline.analysis.study.result import STUDY_FILE, Study
from safro_pipeline.analysis.study.study import build_sweep, summarize_study
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.steps.feedback import resolve_feedback_rules


def run_study(context: StepContext) -> Study:
    """Return the study of the published labels, and store it for the report."""
    lake, manifest, settings = context.lake, context.manifest, context.settings
    cohort = Cohort.from_manifest(manifest, settings.labels, settings.study)
    sweep = build_sweep(settings.labels, settings.study)
    definitions = list(dict.fromkeys([settings.labels, *sweep.values()]))
    kernel = StudyKernel(cohort, definitions, settings.study.click_feedback)
    spark, snapshot = context.open_spark(), LakeSnapshot(lake.location, manifest.tables)
    with log_step(f"Following the searches of {cohort.first_day} to {cohort.last_day}"):
        sums = collect_study_sums(spark, snapshot, kernel, resolve_feedback_rules(context))
    study = summarize_study(sums, cohort, definitions, sweep, settings.study.min_gain)
    storage.write_json(lake.get_path(STUDY_FILE), study.model_dump(mode="json"))
    return study
