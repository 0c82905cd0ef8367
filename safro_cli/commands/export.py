"""`safro export`."""

import sys
from typing import TYPE_CHECKING

import click

from etl.schemas import TABLES, get_history_table
from safro.errors import LakeStateError
from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@click.argument("table", type=click.Choice(list(TABLES)))
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["csv", "jsonl", "parquet"]),
    default="csv",
    show_default=True,
    help="CSV is safe to open in a spreadsheet; the others are exact.",
)
@add_lake_options
def export(context: StepContext, table: str, file_format: str) -> None:
    """Print a table on standard output, in a stable order."""
    from safro_pipeline.steps.export import export_table

    output = sys.stdout.buffer
    if file_format == "parquet" and output.isatty():
        raise click.UsageError(f"Parquet is binary. Send it to a file: > {table}.parquet")
    version = context.manifest.tables.get(table)
    if version is None and table in ("examples", "history"):
        raise LakeStateError(f"The lake has no {table} yet. `safro train` builds them.")
    tables = TABLES | {"history": get_history_table(context.manifest.history_features)}
    export_table(context.lake.location, tables[table], version, file_format, output)
