"""`safro status`."""

import json
from collections import defaultdict
from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@add_lake_options
def status(context: StepContext, as_json: bool) -> None:
    """Say what the lake holds, what is served, under which settings, and what to do next."""
    from safro_pipeline.steps.status import read_status
    from safro_pipeline.stored_settings import format_setting

    fields = read_status(context).model_dump(mode="json")
    if as_json:
        click.echo(json.dumps(fields))
        return
    fields["serving"] = [f"{model} to {share:.1%}" for model, share in fields["serving"].items()]
    sections = defaultdict(list)
    for key, value in fields.pop("settings").items():
        section, _, name = key.partition(".")
        sections[f"[{section}]"].append(f"{name} = {format_setting(value)}")
    last_fields = {name: fields.pop(name) for name in ("last_loosening", "next_step")}
    for name, value in (fields | sections | last_fields).items():
        if isinstance(value, dict):
            value = [f"{key} {item}" for key, item in value.items()]
        if isinstance(value, list):
            value = ", ".join(map(str, value)) or None
        click.echo(f"{name.replace('_', ' '):<20}{'none' if value is None else value}")
