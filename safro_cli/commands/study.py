"""`safro study`."""

from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@add_lake_options
def study(context: StepContext, as_json: bool) -> None:
    """Test whether the label predicts long-term retention."""
    from safro_pipeline.report.study import build_study_section
    from safro_pipeline.steps.study import run_study

    result = run_study(context)
    click.echo(
        result.model_dump_json(indent=1) if as_json else build_study_section(result).format_text()
    )
