"""Running the label study on a lake."""

from collections import defaultdict
from functools import partial

from etl.engine.tasks import shuffle_tables
from etl.jobs.study.cohort import Cohort
from etl.jobs.study.kernel import LABEL_COLUMNS, StudyKernel, StudySums
from etl.jobs.user_sums import sources
from etl.labels.baselines import compute_population_baseline
from etl.schemas import ACTIVITY, LABELS
from etl.tables.commits import LakeSnapshot
from etl.tables.lake import Lake
from safro.lake import storage
from safro.statistics.metrics import FEEDBACK_PREFIX
from safro_pipeline.analysis.study.result import STUDY_FILE, Study
from safro_pipeline.analysis.study.study import build_sweep, summarize_study
from safro_pipeline.progress import log_step
from safro_pipeline.settings import SettingsDict, resolve_settings
from safro_pipeline.spark import open_spark


def run_study(lake: Lake, overrides: SettingsDict) -> Study:
    """Return the study of the published labels, and store it for the report."""
    manifest = lake.read_manifest()
    settings = resolve_settings(manifest, overrides)
    cohort = Cohort.from_manifest(manifest, settings.labels, settings.study)
    sweep = build_sweep(settings.labels, settings.study)
    definitions = list(dict.fromkeys([settings.labels, *sweep.values()]))
    kernel = StudyKernel(cohort, definitions, FEEDBACK_PREFIX + settings.study.click_feedback)

    spark, snapshot = open_spark(lake, settings), LakeSnapshot(lake.location, manifest.tables)
    label_files, activity_files = snapshot.list_files(LABELS), snapshot.list_files(ACTIVITY)
    labels = sources.plan_user_sources(spark, LABELS, label_files, LABEL_COLUMNS)
    activity = sources.plan_user_sources(spark, ACTIVITY, activity_files, ("user_id", "day"))
    clicks = sources.plan_request_shuffle(
        spark, snapshot, cohort.first_day, cohort.last_day, settings.input.attribution_window_s
    )
    shuffle_users = partial(
        shuffle_tables,
        spark,
        key=sources.USER_KEY,
        partition_count=sources.count_user_partitions(spark, label_files),
    )
    with log_step(f"Following the searches of {cohort.first_day} to {cohort.last_day}"):
        histograms = defaultdict(list)
        if kernel.other_quantiles:
            for partition in shuffle_users(labels, reduce=kernel.count_baselines):
                for key, histogram in partition.items():
                    histograms[key].append(histogram)
        populations = {
            key: compute_population_baseline(parts, settings.labels)
            for key, parts in histograms.items()
        }
        sum_partition = partial(kernel.sum_partition, populations)
        results = shuffle_users([*labels, *activity], reduce=sum_partition, upstream=clicks)
    fields = [sum(values) for values in zip(*filter(None, results), strict=True)]
    sums = StudySums._make(fields) if fields else None
    study = summarize_study(sums, cohort, definitions, sweep, settings.study.min_gain)
    storage.write_json(lake.get_path(STUDY_FILE), study.model_dump(mode="json"))
    return study
