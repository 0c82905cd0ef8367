"""`safro status`."""

import json
from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@add_lake_options
def status(context: StepContext, as_json: bool) -> None:
    """Say what the lake holds, and what is served to whom."""
    from safro_pipeline.steps.status import read_status

    fields = read_status(context).model_dump(mode="json")
    if as_json:
        click.echo(json.dumps(fields))
        return
    fields["serving"] = [f"{model} to {share:.1%}" for model, share in fields["serving"].items()]
    for name, value in fields.items():
        if isinstance(value, dict):
            value = [f"{key} {item}" for key, item in value.items()]
        if isinstance(value, list):
            value = ", ".join(map(str, value)) or None
        click.echo(f"{name.replace('_', ' '):<20}{'none' if value is None else value}")
