"""`safro check`."""

from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@click.option("--days", type=click.IntRange(1, 36_500), help="Validate only the newest days.")
@add_lake_options
def check(context: StepContext, days: int | None) -> None:
    """Validate what is published, and compare the newest day with its history."""
    from safro_pipeline.steps import check as steps

    steps.check_lake(context, days)
