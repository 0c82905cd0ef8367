"""`safro train`."""

import os
from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from etl.tables.lake import Lake
    from safro_pipeline.context import StepContext
    from safro_pipeline.run_record import Run

STEPS = ("examples", "reward-model", "policy", "evaluate", "promote")


@click.command()
@add_lake_options
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="[default: 0]")
@click.option("--no-promote", is_flag=True, help="Evaluate only: serve nothing, and count no test.")
@click.option("--step", type=click.Choice(STEPS), help="Only this step of the run --run-id.")
@click.option("--run-id", metavar="ID", help="Name the run, or resume the one with this name.")
@click.option("--like", metavar="RUN", help="Check that training again gives this run's policy.")
def train(
    context: StepContext,
    seed: int | None,
    no_promote: bool,
    step: str | None,
    run_id: str | None,
    like: str | None,
) -> None:
    """Train a policy, evaluate it, and promote it if it is better."""
    from safro_pipeline.steps import train as steps
    from safro_pipeline.steps.rescaling import find_training_delay

    if not like and (reason := find_training_delay(context)):
        click.echo(f"not trained: {reason}")
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:  # set by torchrun
        from safro_pipeline.steps.distributed import run_distributed_step

        run_distributed_step(context, step, run_id, seed)
        return
    if like:
        if step or run_id or seed is not None:
            raise click.UsageError("--like takes its seed from that run, and has no steps or id.")
        click.echo(f"reproduced {steps.reproduce_run(context, like).run_id}")
        return
    if step and not run_id:
        raise click.UsageError("--step needs --run-id, which ties a run's steps together.")
    if step == "promote" and no_promote:
        raise click.UsageError("--step promote and --no-promote contradict each other.")
    if step and run_id:
        run = steps.train_step(context, step, run_id, seed, no_promote)
    else:
        run = steps.train_challenger(context, seed, run_id=run_id, promote=not no_promote)
    if step in (None, "promote"):
        click.echo(_describe_outcome(context.lake, run))


def _describe_outcome(lake: Lake, run: Run) -> str:
    from safro_pipeline.report.summary import list_guardrails

    state = lake.registry.read_promotion_state()
    if run.run_id == state.promoted:
        return "promoted"
    if run.run_id == state.canary:
        return f"canary: {run.run_id}"
    if run.run_id == state.awaiting_approval:
        return f"not promoted: {run.verdict}, awaiting approval"
    failed = run.evaluation and list_guardrails(run.evaluation, "broken", "exceeded")
    if failed and run.verdict == "better":
        return f"not promoted: better, but past the guardrail on {', '.join(failed)}"
    return f"not promoted: {run.verdict}"
