"""A training step under torchrun. Every process trains; only rank 0 locks and writes."""

from safro.errors import InputError
from safro_pipeline.context import StepContext
from safro_pipeline.steps.runs import load_reward_model, load_run, load_training_context
from safro_pipeline.steps.train import train_step
from training import distributed
from training.algorithms.policy_training import fit_policy
from training.algorithms.reward_model import train_reward_model


def run_distributed_step(
    context: StepContext, step: str | None, run_id: str | None, seed: int | None
) -> None:
    """Run the `reward-model` or `policy` step of an existing run as one of several processes."""
    if not run_id or step not in ("reward-model", "policy"):
        raise InputError(
            "Under torchrun, pass --run-id and --step reward-model or --step policy. "
            "The other steps run in one process."
        )
    run = load_run(context, run_id, seed)
    lake = context.lake
    with distributed.open_process_group():
        if distributed.get_rank() == 0:
            train_step(context, step, run_id, seed)
        elif step == "reward-model" and not run.reward_model:
            train_reward_model(load_training_context(lake, run))
        elif step == "policy" and not run.policy:
            training_context = load_training_context(lake, run)
            fit_policy(training_context, load_reward_model(lake, run, training_context))
