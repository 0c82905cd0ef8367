"""`safro accept`."""

from datetime import datetime
from typing import TYPE_CHECKING

import click

from safro_cli.options import DAY, add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@click.argument("scores", metavar="SCORE...", nargs=-1, required=True)
@click.option(
    "--day", type=DAY, metavar="DAY", required=True, help="The day on which the scale changed."
)
@add_lake_options
def accept(context: StepContext, scores: tuple[str, ...], day: datetime) -> None:
    """Accept that SCORE was rescaled on purpose: checks and training then use only later days."""
    from safro_pipeline.steps.rescaling import accept_rescaling

    accept_rescaling(context, scores, day.date())
