"""`safro label`."""

from typing import TYPE_CHECKING, Any

import click

from safro_cli.options import add_input_options, add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@add_input_options
@click.option("--dry-run", is_flag=True, help="Show how the first rows are read; write nothing.")
@add_lake_options
def label(context: StepContext, dry_run: bool, **inputs: Any) -> None:
    """Ingest logs, label their searches, validate and publish.

    Each LOG is a file, directory, glob or Delta table. With none, the lake's own events are used,
    which suits --through and --restate.
    """
    if dry_run:
        from safro_pipeline.steps.preview import preview_inputs

        paths = inputs["logs"], inputs["feedback"], inputs["activity"]
        click.echo(preview_inputs(context, *paths))
    else:
        from safro_pipeline.steps.label import label_logs

        label_logs(context, **inputs)
