"""`safro bundle`."""

import logging
from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext

logger = logging.getLogger(__name__)


@click.command()
@click.argument("out", default="bundle")
@add_lake_options
@click.option(
    "--model",
    metavar="RUN",
    help='A run id, "latest" or "production", for all users.  [default: what the lake serves]',
)
def bundle(context: StepContext, out: str, model: str | None) -> None:
    """Export what is served to the directory OUT, for a service in any language.

    That is the promoted model or the production weights, and any canary and holdback.
    """
    from safro.bundle_export import export_deployment
    from safro.deployment import read_lake_deployment
    from safro.errors import InputError
    from safro.lake import storage

    directory = storage.resolve_location(out)
    if f"{directory}/".startswith(f"{context.lake.get_path('models')}/"):
        raise InputError(f"{directory} is in the lake's model registry. Name another directory.")
    deployment = read_lake_deployment(context.lake.registry, model)
    export_deployment(deployment, directory)
    logger.info(f"Wrote {', '.join(deployment.policies)} to {directory}.")
