"""Reading out an A/B test, and storing the result for the report."""

from collections.abc import Mapping
from datetime import date
from functools import partial

from etl.ingest.assignments import read_assignment_rows
from etl.jobs.user_sums.assignments import (
    Assignments,
    assign_users,
)
from etl.jobs.user_sums.collection import collect_arm_sums
from etl.jobs.user_sums.kernel import ComparisonPlan
from safro.errors import InputError, InsufficientDataError
from safro.lake import storage
from safro_pipeline.analysis.experiment.readout import compare_with_control
from safro_pipeline.analysis.experiment.result import EXPERIMENT_FILE, Readout
from safro_pipeline.analysis.experiment.sample_ratio import check_sample_ratio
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
        assignments = Assignments.from_rows(rows, experiment.max_overlap_share)
    arms = list(assignments.arm_sizes)
    sample_ratio = check_sample_ratio(assignments.arm_sizes, split, experiment.mismatch_p)
    control = control or ("control" if "control" in arms else arms[0])
    if control not in arms:
        raise InputError(f"There is no arm {control}. The arms are: {', '.join(arms)}.")

    plan = ComparisonPlan(
        start=start,
        days=days,
        period_starts=[0],
        arm_count=len(arms),
        assign_users=partial(assign_users, start, settings.timezone),
        labels=settings.labels,
        pre_period_days=experiment.pre_period_days,
    )
    rules, spark = resolve_feedback_rules(context), context.open_spark()
    with log_step("Comparing the arms"):
        sources = [assignments.to_source(spark)]
        arm_sums = collect_arm_sums(spark, lake.location, manifest, plan, rules, sources)
    sums = dict(zip(arms, arm_sums, strict=True))
    users_found = {arm: int(sums[arm].current["users"].sum()) for arm in arms}
    if not any(users_found.values()):
        raise InsufficientDataError(
            "No assigned user searched during the experiment. Check --start, and that the "
            "assignments spell user ids as the log does."
        )
    readout = Readout(
        start=start,
        end=days[-1],
        control=control,
        primary_metric=experiment.primary_metric,
        objectives=sums[control].objectives,
        sample_ratio=sample_ratio,
        users_found=users_found,
        users_in_several_arms=assignments.overlap_count,
        comparisons=[
            compare_with_control(
                arm, sums[arm], sums[control], days, sample_ratio, experiment, settings.guardrails
            )
            for arm in arms
            if arm != control
        ],
    )
    storage.write_json(lake.get_path(EXPERIMENT_FILE), readout.model_dump(mode="json"))
    return readout
