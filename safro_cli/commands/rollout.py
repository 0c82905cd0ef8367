"""`safro rollout`."""

from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from etl.tables.lake import Lake
    from safro_pipeline.settings import SettingsDict


@click.command()
@add_lake_options
def rollout(lake: Lake, overrides: SettingsDict) -> None:
    """Ramp, promote or withdraw the canary, or roll back, on the newest labels.

    Prints one line for each change of what is served, or "unchanged: REASON".
    """
    from safro_pipeline.steps.rollout import advance_rollout

    click.echo(advance_rollout(lake, overrides))
