"""`safro vacuum`."""

from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from etl.tables.lake import Lake
    from safro_pipeline.settings import SettingsDict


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
def vacuum(lake: Lake, overrides: SettingsDict, keep_days: float | None, min_files: int) -> None:
    """Compact small files, and delete old table versions, runs and quality results.

    The examples of the promoted, the previous, the canary and the newest model are kept.
    """
    from safro_pipeline.settings import merge_settings
    from safro_pipeline.steps.vacuum import vacuum_lake

    if keep_days is not None:
        overrides = merge_settings(overrides, {"retention": {"version_days": keep_days}})
    vacuum_lake(lake, overrides, min_files)
