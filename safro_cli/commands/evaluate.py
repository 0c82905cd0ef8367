"""`safro evaluate`."""

from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options, parse_weights

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@add_lake_options
@click.option(
    "--weights",
    required=True,
    metavar="W1,W2,...",
    type=parse_weights,
    help="One weight for each of fusion.objectives, in that order.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def evaluate(context: StepContext, weights: list[float], as_json: bool) -> None:
    """Estimate from the log what one fixed weight vector would change."""
    from safro_pipeline.report.summary import describe_weights_evaluation
    from safro_pipeline.steps.evaluate import evaluate_fixed_weights

    result = evaluate_fixed_weights(context, weights)
    click.echo(result.model_dump_json(indent=1) if as_json else describe_weights_evaluation(result))
