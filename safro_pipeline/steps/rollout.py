"""Analysing the canary and the holdback on the newest labels, and applying the rollout rule."""

import logging
from collections.abc import Mapping

from expectations.results import read_validation
from safro.assignment import ArmName
from safro.digest import digest_values
from safro.errors import InputError, QualityError, TransientError
from safro.lake.manifest import Manifest
from safro.lake.promotion_state import PromotionState
from safro_pipeline.analysis.sequential.assessment import get_guardrail_rules
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.rollout.analysis import AllocationPeriods, add_assessments, create_evidence
from safro_pipeline.rollout.evidence import RolloutEvidence, find_evidence, save_evidence
from safro_pipeline.rollout.history import describe_event
from safro_pipeline.rollout.state_machine import decide_rollout
from safro_pipeline.rollout.traffic import compute_current_share, select_arm_days
from safro_pipeline.run_record import RunRegistry
from safro_pipeline.settings import Settings
from safro_pipeline.steps.feedback import resolve_feedback_rules
from safro_pipeline.steps.promotion import edit_promotion_state
from safro_pipeline.steps.staleness import withdraw_stale_models

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3
_ANALYSED_TABLES = ("events", "feedback", "labels")


def advance_rollout(context: StepContext) -> str:
    """Return one line for each change that was made, or "unchanged: <reason>".

    The analysis holds no lock. Its result is applied only if the allocation is still the one that
    was analysed, so a concurrent `promote` or `rollback` is never overwritten.
    """
    lake, first_change = context.lake, len(context.promotion_state.changes)
    try:
        withdraw_stale_models(context)
    except (InputError, QualityError) as error:  # the arms' evidence of harm must still be read
        logger.warning(f"Warning: the served models were not checked for staleness. {error}")
    for _ in range(_MAX_ATTEMPTS):
        manifest, settings = context.manifest, context.settings  # the editor reloads them
        state = lake.registry.read_promotion_state()
        evidence = {
            arm.name: _get_evidence(context, state, arm.name)
            for arm in (state.allocation.arms if state.allocation else ())
        }
        check = read_validation(lake.location, "check")
        is_check_failing = bool(check and check.through == manifest.through and not check.success)
        with edit_promotion_state(context) as editor:
            if editor.state != state or editor.through != manifest.through:
                continue
            editor.state = decided = decide_rollout(editor, evidence, is_check_failing)
        _warn_of_noncompliance(state, manifest, evidence, settings)
        changes = decided.changes[first_change:]
        lines = [describe_event(change) for change in changes]
        return "\n".join(lines) or f"unchanged: {_describe_progress(decided, evidence)}"
    raise TransientError(f"The lake changed during each of {_MAX_ATTEMPTS} analyses. Try again.")


def _get_evidence(context: StepContext, state: PromotionState, name: ArmName) -> RolloutEvidence:
    """Return the evidence on arm `name`. Spark starts only if it has traffic not yet analysed."""
    lake, manifest, settings = context.lake, context.manifest, context.settings
    assert manifest.through is not None
    evidence = create_evidence(state, name, manifest.through, settings.rollout.max_days)
    periods = AllocationPeriods.from_days(select_arm_days(state, name, manifest))
    if not periods.days:
        return evidence
    guardrails = settings.guardrails  # today's, whatever the model was trained with
    versions = [manifest.tables.get(table) for table in _ANALYSED_TABLES]
    feedback_rules = resolve_feedback_rules(context)
    evidence.source = digest_values(
        versions, periods.days, guardrails, feedback_rules, evidence.model, evidence.look_days
    )
    if (stored := find_evidence(lake, evidence.salt)) and stored.source == evidence.source:
        return stored

    from etl.jobs.user_sums.collection import collect_arm_sums
    from safro_pipeline.rollout.plan import plan_comparison

    labels, run = settings.labels, RunRegistry(lake.location).get_trained_run(evidence.model)
    if run.counts_switches_as_failures:  # a model is tested on the target that it was trained for
        labels = labels.model_copy(update={"quick_switch_satisfies": False})
    spark, plan = context.open_spark(), plan_comparison(state, name, periods, labels)
    with log_step(f"Comparing {evidence.model} with {evidence.baseline}"):
        sums = collect_arm_sums(spark, lake.location, manifest, plan, feedback_rules)
        rules = get_guardrail_rules(settings, sums[0].objectives)
        evidence = add_assessments(evidence, sums, periods, rules)
    save_evidence(lake, evidence)
    return evidence


def _warn_of_noncompliance(
    state: PromotionState,
    manifest: Manifest,
    evidence: Mapping[ArmName, RolloutEvidence],
    settings: Settings,
) -> None:
    minimum = settings.rollout.min_compliance
    share = compute_current_share(state, manifest)
    if share is not None and share < minimum:
        logger.warning(
            f"Warning: servers do not follow the assignment. Only {share:.0%} of the requests of "
            f"{manifest.through} name the current allocation. Pass user_id to Ranker.rank, call "
            "reload(), and log the record's `model` and `rollout`."
        )
    for name, arm in evidence.items():
        if arm.assessments and arm.compliance < minimum:
            logger.warning(
                f"Warning: servers do not follow the assignment. In one arm of the {name}'s test, "
                f"only {arm.compliance:.0%} of requests were served by the assigned model, below "
                f"rollout.min_compliance={minimum}. Pass Ranker.rank the user_id that is logged."
            )


def _describe_progress(state: PromotionState, evidence: Mapping[ArmName, RolloutEvidence]) -> str:
    if state.canary and state.awaiting_approval == state.canary:
        return f"the canary {state.canary} is proved, and awaits `safro promote`"
    parts = [
        f"the {name}'s test of {arm.model} has {len(arm.assessments)} days of evidence"
        for name, arm in evidence.items()
    ]
    return "; ".join(parts) or "there is no canary and no holdback"
