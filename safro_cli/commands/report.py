"""`safro report`."""

from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@add_lake_options
def report(context: StepContext) -> None:
    """Write the lake's report, one HTML page, and print where it is."""
    from safro_pipeline.report.page import write_report

    click.echo(write_report(context))
