"""`safro rollback`."""

import logging
from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext

logger = logging.getLogger(__name__)


@click.command()
@add_lake_options
@click.option("--canary", is_flag=True, help="Withdraw only the canary.")
@click.option("--lift", is_flag=True, help="Change nothing served, but let `train` promote again.")
def rollback(context: StepContext, canary: bool, lift: bool) -> None:
    """Undo the last promotion of a model or of weights, end any canary, and hold promotion."""
    from safro_pipeline.steps.promotion import lift_hold, roll_back

    if canary and lift:
        raise click.UsageError("--canary and --lift contradict each other.")
    state = lift_hold(context) if lift else roll_back(context, canary)
    logger.info(f"Serving {state.promoted or 'the production weights'}.")
    if state.production:
        logger.info(f"The production weights are {state.production.describe_formula()}.")
    if state.held:
        logger.info(
            "Nothing is promoted automatically until `safro rollback --lift` or `safro promote`."
        )
