"""`safro vacuum`."""

from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@click.option(
    "--keep-days",
    type=click.FloatRange(0, 36_500),
    help="Keep the versions that were current this recently, for those still reading them. "
    "Default: retention.version_days, which is 7.",
)
@click.option(
    "--min-files",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="Compact a table only if that saves at least this many files.",
)
@add_lake_options
def vacuum(context: StepContext, keep_days: float | None, min_files: int) -> None:
    """Compact small files, and delete old table versions, runs and quality results.

    The examples of the promoted, the previous, the canary and the newest model are kept.
    """
    from safro_pipeline.steps.vacuum import vacuum_lake

    if keep_days is not None:
        context.add_overrides({"retention": {"version_days": keep_days}})
    vacuum_lake(context, min_files)
