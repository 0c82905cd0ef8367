"""`safro promote`."""

import logging
from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext

logger = logging.getLogger(__name__)


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--canary", is_flag=True, help="Serve it only to rollout.canary_share of users.")
@add_lake_options
def promote(context: StepContext, run_id: str | None, canary: bool) -> None:
    """Serve RUN whatever its verdict, as a recorded manual choice.

    RUN is a run id or "latest". The default is the run that awaits approval.
    """
    from safro_pipeline.steps.promotion import promote_manually

    run = promote_manually(context, run_id, canary)
    role = "the canary" if canary else "promoted by hand"
    logger.info(f"Run {run.run_id} is {role}. Its verdict: {run.verdict or 'none yet'}.")
