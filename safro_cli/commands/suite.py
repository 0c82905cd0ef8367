"""`safro suite`."""

from typing import TYPE_CHECKING

import click

from etl.schemas import ALL_TABLES
from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@click.argument(
    "name", metavar="[TABLE]", type=click.Choice([t.name for t in ALL_TABLES]), required=False
)
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print TABLE's built-in suite as Great Expectations JSON.",
)
@add_lake_options
def suite(context: StepContext, name: str | None, as_json: bool) -> None:
    """List the expectations of TABLE, or of every table."""
    if as_json and not name:
        raise click.UsageError("--json needs a TABLE.")
    from safro_pipeline.steps.suites import describe_suite, export_suite

    for table in (table for table in ALL_TABLES if name in (None, table.name)):
        lines = [export_suite(context, table)] if as_json else describe_suite(context, table)
        click.echo("\n".join(lines))
