"""The steps of a training run. Each stores its result, so a rerun repeats no finished step."""

from dataclasses import replace
from typing import TYPE_CHECKING

from safro.bundle import Bundle
from safro.errors import QualityError
from safro.lake import storage
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.rollout.traffic import is_canary_in_test
from safro_pipeline.run_record import PolicyRecord, RewardModelRecord, Run, RunRegistry
from safro_pipeline.steps.evaluate import count_as_test, evaluate_run
from safro_pipeline.steps.promotion import submit_challenger
from safro_pipeline.steps.runs import (
    REWARD_MODEL_FILE,
    load_reward_model,
    load_run,
    load_training_context,
    save_run,
    start_run,
)

if TYPE_CHECKING:
    from training.algorithms.reward_model import RewardModel
    from training.context import TrainingContext


def train_challenger(
    context: StepContext,
    seed: int | None = 0,
    *,
    run_id: str | None = None,
    promote: bool = True,
) -> Run:
    """Run every training step, and return the evaluated run.

    Unless `promote`, the run is not submitted for serving and spends no significance level.
    """
    with context.lock_lake():
        run = start_run(context, seed, run_id, no_promote=not promote)
        run = count_as_test(context, run) if promote else _exclude_from_promotion(context, run)
        run = evaluate_and_refit(context, fit_policy(context, fit_reward_model(context, run)))
        if promote:
            submit_challenger(context, run)
    return run


def train_step(
    context: StepContext,
    name: str,
    run_id: str,
    seed: int | None,
    no_promote: bool = False,
) -> Run:
    """Run the step `name` of the run `run_id`, and return the run."""
    with context.lock_lake():
        if name == "examples":
            return start_run(context, seed, run_id, no_promote)
        run = load_run(context, run_id, seed)
        if name == "promote":
            run = count_as_test(context, run)
            submit_challenger(context, run)
            return run
        if no_promote:
            run = _exclude_from_promotion(context, run)
        stages = {
            "reward-model": fit_reward_model,
            "policy": fit_policy,
            "evaluate": evaluate_and_refit,
        }
        return stages[name](context, run)


def fit_reward_model(context: StepContext, run: Run) -> Run:
    """Return `run` with its reward model fitted and stored."""
    lake = context.lake
    if run.reward_model:
        return run
    with log_step(f"Fitting the reward model on {run.data.searches['train']:,} searches"):
        from training.algorithms.reward_model import train_reward_model

        model, curve = train_reward_model(load_training_context(lake, run))
    location = lake.registry.get_run_path(run.run_id, REWARD_MODEL_FILE)
    storage.write_bytes(location, model.to_bytes())
    return save_run(
        context, run.model_copy(update={"reward_model": RewardModelRecord(curve=curve)})
    )


def fit_policy(context: StepContext, run: Run) -> Run:
    """Return `run` with its policy trained and exported as a bundle."""
    if run.policy:
        return run
    with log_step("Training the policy"):
        training_context = load_training_context(context.lake, run)
        reward_model = load_reward_model(context.lake, run, training_context)
        bundle, policy = _train_bundle(run, training_context, reward_model)
    bundle.write(context.lake.registry.get_bundle_path(run.run_id))
    return save_run(context, run.model_copy(update={"policy": policy}))


def evaluate_and_refit(context: StepContext, run: Run) -> Run:
    """Return `run` evaluated and, if it may now become the canary, fitted again to all users.

    A canary is its own independent test, so it needs no held-out users. A run that is proved
    off-policy is served as it was evaluated.
    """
    run = evaluate_run(context, run)
    state = context.lake.registry.read_promotion_state()
    was_served = any(change.run_id == run.run_id for change in state.changes)
    is_blocked = was_served or is_canary_in_test(state, context.manifest)
    if run.refit or is_blocked or not (run.evaluation and run.evaluation.canary_eligible):
        return run
    with log_step("Fitting both models again, on all users"):
        bundle, refit = _train_both_models(context, run, is_refit=True)
    bundle.write(context.lake.registry.get_bundle_path(run.run_id))
    return save_run(context, run.model_copy(update={"refit": refit}))


def reproduce_run(context: StepContext, run_id: str) -> Run:
    """Train again from a run's data, seed and settings, write nothing, and return the run.

    Raise QualityError if the exported graph differs.
    """
    run = RunRegistry(context.lake.location).get_trained_run(run_id)
    load_run(context, run.run_id, None)
    with log_step(f"Training again as run {run.run_id} did"):
        _, policy = _train_both_models(context, run, is_refit=bool(run.refit))
    expected = run.refit or run.policy
    assert expected
    if policy.sha256 != expected.sha256:
        raise QualityError(
            f"The same data, seed and settings gave a policy other than that of run {run.run_id}. "
            "Another version of SaFRO or torch, or another processor type, can cause that."
        )
    return run


def _train_both_models(
    context: StepContext, run: Run, is_refit: bool
) -> tuple[Bundle, PolicyRecord]:
    training_context = load_training_context(context.lake, run)
    from training.algorithms.reward_model import train_reward_model

    if is_refit:
        training_context = replace(
            training_context, examples=training_context.examples.merge_splits()
        )
    return _train_bundle(run, training_context, train_reward_model(training_context)[0])


def _train_bundle(
    run: Run, training_context: TrainingContext, reward_model: RewardModel
) -> tuple[Bundle, PolicyRecord]:
    from training.algorithms import policy_training
    from training.models.export import export_bundle

    network, curve = policy_training.fit_policy(training_context, reward_model)
    bundle = export_bundle(network, training_context, run.run_id)
    parameters = sum(tensor.numel() for tensor in network.parameters())
    return bundle, PolicyRecord(curve=curve, parameters=parameters, sha256=bundle.manifest.sha256)


def _exclude_from_promotion(context: StepContext, run: Run) -> Run:
    """Return `run` with `no_promote`, unless its evaluation has already counted as a test."""
    if run.no_promote or run.evaluation:
        return run
    return save_run(context, run.model_copy(update={"no_promote": True}))
