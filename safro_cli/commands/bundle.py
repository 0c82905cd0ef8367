"""`safro bundle`."""

import logging

import click

from safro_cli.options import add_settings_options

logger = logging.getLogger(__name__)


@click.command()
@click.argument("out", default="bundle")
@click.option("--lake", metavar="DIR", help="The lake: a directory or a URI.")
@add_settings_options
@click.option(
    "--model",
    metavar="RUN",
    help='A run id, "latest" or "production", for all users.  [default: what the lake serves]',
)
def bundle(
    out: str, lake: str | None, config: str | None, assignments: tuple[str, ...], model: str | None
) -> None:
    """Export what is served to the directory OUT, for a service in any language.

    That is the promoted model or the production weights, and any canary and holdback. Without
    --lake, it is the [fusion] weights of --config.
    """
    from safro.bundle_export import export_deployment
    from safro.deployment import create_fixed_deployment, read_lake_deployment
    from safro.errors import InputError
    from safro.lake import storage
    from safro.lake.registry import Registry
    from safro_pipeline.settings import apply_assignments, read_config, validate_settings

    directory = storage.resolve_location(out)
    if lake:
        registry = Registry(lake)
        if f"{directory}/".startswith(f"{storage.join_path(registry.lake, 'models')}/"):
            raise InputError(f"{directory} is in the lake's model registry. Name another path.")
        deployment = read_lake_deployment(registry, model)
    elif model or not (config or assignments):
        raise click.UsageError("Pass --lake, or --config with no --model.")
    else:
        settings = validate_settings(apply_assignments(read_config(config), assignments))
        deployment = create_fixed_deployment(settings.fusion)
    export_deployment(deployment, directory)
    logger.info(f"Wrote {', '.join(deployment.policies)} to {directory}.")
