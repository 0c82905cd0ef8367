"""`safro insights`."""

import sys
from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options
from safro_pipeline.analysis.insights import DEFAULT_DAYS

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@click.option(
    "--days",
    type=click.IntRange(1, 3650),
    default=DEFAULT_DAYS,
    show_default=True,
    help="How many of the newest days to analyse.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")
@click.option(
    "--synonyms",
    "synonym_format",
    type=click.Choice(["csv", "solr"]),
    help="Print the spelling and synonym candidates in this format.",
)
@click.option("--quiet", is_flag=True, help="Print no query; only store the result for the report.")
@add_lake_options
def insights(
    context: StepContext, days: int, as_json: bool, synonym_format: str | None, quiet: bool
) -> None:
    """Show the queries that fail most, their rewrites, and what got worse this week."""
    if as_json + quiet + bool(synonym_format) > 1:
        raise click.UsageError("Give only one of --json, --synonyms and --quiet.")
    from safro_pipeline.analysis.insights.synonyms import format_solr_rules
    from safro_pipeline.report.insights import build_insights_section
    from safro_pipeline.steps.insights import export_synonyms, update_insights

    result = update_insights(context, days)
    if synonym_format == "csv":
        export_synonyms(result, sys.stdout.buffer)
    elif synonym_format == "solr":
        sys.stdout.buffer.writelines(f"{r}\n".encode() for r in format_solr_rules(result.synonyms))
    elif as_json:
        click.echo(result.model_dump_json(indent=1))
    elif not quiet:
        click.echo(build_insights_section(result).format_text())
