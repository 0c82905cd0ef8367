"""The evaluation step of a run, and the evaluation of a given weight vector."""

import logging
import math
from collections.abc import Sequence

from etl.tables.lake import Lake
from safro.assignment import PRODUCTION
from safro.bundle import Bundle
from safro.errors import InputError, ModelNotFoundError, SettingsError
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.report.summary import describe_evaluation
from safro_pipeline.run_record import Run, RunRegistry
from safro_pipeline.steps.runs import (
    create_training_context,
    get_run_settings,
    load_reward_model,
    load_training_context,
    save_run,
)
from training.evaluation.records import Evaluation, WeightsEvaluation
from training.evaluation.significance import SignificanceLevel, allocate_level

logger = logging.getLogger(__name__)


def evaluate_run(context: StepContext, run: Run) -> Run:
    """Return `run` with its evaluation against what is served now, and log a summary."""
    if not run.policy:
        raise ModelNotFoundError(f"Run {run.run_id} has no policy yet: run `--step policy`.")
    if not run.evaluation:
        with log_step("Evaluating on held-out users"):
            evaluation = _evaluate_bundle(context.lake, run)
        run = save_run(context, run.model_copy(update={"evaluation": evaluation}))
    logger.info(describe_evaluation(run))
    return run


def count_as_test(context: StepContext, run: Run) -> Run:
    """Return `run` without `no_promote`, so that it may be served and spends significance level.

    If other tests have lowered the level since its evaluation, it is evaluated again.
    """
    if not run.no_promote:
        return run
    run = run.model_copy(update={"no_promote": False})
    if run.evaluation and (test := run.evaluation.test):
        runs = RunRegistry(context.lake.location).list_runs()
        if find_significance_level(runs, run, run.evaluation.incumbent).level < test.level:
            return evaluate_run(context, run.model_copy(update={"evaluation": None}))
    return save_run(context, run)


def find_significance_level(runs: Sequence[Run], run: Run, incumbent: str) -> SignificanceLevel:
    """Return the level of `run`'s test, given the earlier tests of `incumbent` among `runs`.

    One policy on one version of the examples is one test, however often it is rerun.
    """
    tests = [
        other
        for other in runs
        if not other.no_promote
        and other.evaluation
        and other.evaluation.test
        and other.evaluation.incumbent == incumbent
    ]
    days = {_get_test_key(test): test.through for test in [*tests, run]}
    earlier_days = list(days.values())[: list(days).index(_get_test_key(run))]
    return allocate_level(run.settings.evaluation.false_promotion_rate, run.through, earlier_days)


def evaluate_fixed_weights(
    context: StepContext, weights: Sequence[float], seed: int = 0
) -> WeightsEvaluation:
    """Return the estimated effect of `weights` against the production weights.

    It publishes `examples` if they are out of date, and stores no run.
    """
    from safro_pipeline.steps.examples import publish_examples

    if not (all(map(math.isfinite, weights)) and any(weights)):
        raise InputError(f"--weights must be finite and not all 0, but is {list(weights)}.")
    fusion = get_run_settings(context).fusion
    if len(weights) != len(fusion.objectives):
        raise InputError(
            f"--weights has {len(weights)} numbers, but needs one for each of "
            f"{list(fusion.objectives)}, in that order."
        )
    if not fusion.production_weights:
        raise SettingsError(
            "The log has no weights to compare with. Set fusion.production_weights."
        )
    with context.lock_lake():
        publish_examples(context)
        with log_step("Evaluating the weights"):
            from training.algorithms.reward_model import train_outcome_model
            from training.evaluation.evaluate import evaluate_weights

            training_context = create_training_context(context, seed)
            return evaluate_weights(
                training_context, weights, train_outcome_model(training_context)[0]
            )


def _evaluate_bundle(lake: Lake, run: Run) -> Evaluation:
    from training.algorithms.reward_model import train_outcome_model
    from training.evaluation.evaluate import evaluate_challenger

    registry, training_context = RunRegistry(lake.location), load_training_context(lake, run)
    promoted = registry.read_promotion_state().promoted
    return evaluate_challenger(
        training_context,
        Bundle.read(registry.get_bundle_path(run.run_id)),
        Bundle.read(registry.get_bundle_path(promoted)) if promoted else None,
        promoted or PRODUCTION,
        reward_model=load_reward_model(lake, run, training_context),
        outcome_model=train_outcome_model(training_context)[0],
        significance=find_significance_level(registry.list_runs(), run, promoted or PRODUCTION),
    )


def _get_test_key(run: Run) -> tuple[int, str | None]:
    return run.examples_version, run.policy.sha256 if run.policy else None
