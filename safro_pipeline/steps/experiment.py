"""Reading out an A/B test, and storing the result for the report."""

from collections.abc import Mapping
from datetime import date

import numpy as np

from etl.ingest.assignments import read_assignment_rows
from etl.jobs.user_sums.assignments import Assignments, assign_users
from etl.jobs.user_sums.collection import collect_arm_sums
from etl.jobs.user_sums.kernel import ComparisonPlan
from safro.errors import InputError, InsufficientDataError
from safro.lake import storage
from safro_pipeline.analysis.experiment.readout import compare_with_control
from safro_pipeline.analysis.experiment.result import EXPERIMENT_FILE, Readout
from safro_pipeline.analysis.experiment.sample_ratio import check_sample_ratio
from safro_pipeline.analysis.sequential.assessment import get_guardrail_rules
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.steps.feedback import resolve_feedback_rules


def read_out_experiment(
    context: StepContext,
    assignments_path: str,
    start: date,
    end: date | None,
    control: str | None,
    split: Mapping[str, float],
) -> Readout:
    """Compare each arm with the control from `start` through `end`, and return the readout."""
    lake, manifest, settings = context.lake, context.manifest, context.settings
    experiment = settings.experiment
    days = [
        day
        for day, stats in sorted(manifest.days.items())
        if start <= day <= (end or day) and not stats.thin
    ]
    if not days:
        raise InsufficientDataError(
            f"The lake has no complete day from {start}{f' to {end}' if end else ' on'}. "
            f"It is labelled through {manifest.through}."
        )
    with log_step("Reading the assignments"):
        rows = read_assignment_rows(
            [assignments_path],
            experiment.assignments,
            settings.timezone,
            settings.input.anonymous_ids,
            lambda location: context.open_spark([location]),
        )
        is_split_equal = len(set(split.values())) <= 1
        assignments = Assignments.from_rows(
            rows, start, days[-1], settings.timezone, experiment.max_overlap_share, is_split_equal
        )
    arms, sizes = assignments.arms, assignments.group_sizes
    sample_ratio = check_sample_ratio(assignments.sum_by_arm(sizes), split, experiment.mismatch_p)
    control = control or ("control" if "control" in arms else arms[0])
    if control not in arms:
        raise InputError(f"There is no arm {control}. The arms are: {', '.join(arms)}.")

    plan = ComparisonPlan(
        start=start,
        days=days,
        period_starts=[0],
        arm_count=sizes.size,
        assign_users=assign_users,
        labels=settings.labels,
        pre_period_days=experiment.pre_period_days,
    )
    feedback_rules, spark = resolve_feedback_rules(context), context.open_spark()
    with log_step("Comparing the arms"):
        sources = [assignments.to_source(spark)]
        sums = collect_arm_sums(spark, lake.location, manifest, plan, feedback_rules, sources)
    users_found = assignments.sum_by_arm(np.array([group.current["users"].sum() for group in sums]))
    if not any(users_found.values()):
        raise InsufficientDataError(
            "No assigned user searched during the experiment. Check --start, and that the "
            "assignments spell user ids as the log does."
        )
    rules = get_guardrail_rules(settings, sums[0].objectives)
    periods = dict(zip(assignments.cohort_starts, map(assignments.sum_by_arm, sizes), strict=True))
    readout = Readout(
        start=start,
        end=days[-1],
        control=control,
        primary_metric=experiment.primary_metric,
        objectives=list(rules),
        sample_ratio=sample_ratio,
        users_found=users_found,
        users_in_several_arms=assignments.overlap_count,
        exposure_periods=periods if len(periods) > 1 else {},
        comparisons=[
            compare_with_control(arm, treated, untreated, days, sample_ratio, experiment, rules)
            for arm in arms
            if arm != control
            for treated, untreated in [assignments.merge_cohorts(sums, (arm, control))]
        ],
    )
    storage.write_json(lake.get_path(EXPERIMENT_FILE), readout.model_dump(mode="json"))
    return readout
