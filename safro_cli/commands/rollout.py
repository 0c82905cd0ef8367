"""`safro rollout`."""

from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@add_lake_options
def rollout(context: StepContext) -> None:
    """Ramp, promote or withdraw the canary, or roll back, on the newest labels.

    Prints one line for each change of what is served, or "unchanged: REASON".
    """
    from safro_pipeline.steps.rollout import advance_rollout

    click.echo(advance_rollout(context))
