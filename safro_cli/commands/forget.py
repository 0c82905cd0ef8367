"""`safro forget`."""

from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@click.option("--users", required=True, metavar="FILE", help="UTF-8 text, one user id per line.")
@add_lake_options
def forget(context: StepContext, users: str) -> None:
    """Remove users from every table and old version, and keep them out.

    Prints the models that were trained on them.
    """
    from safro_pipeline.steps.forget import forget_users, read_user_ids

    for line in forget_users(context, read_user_ids(users)):
        click.echo(line)
