"""`safro promote`."""

import logging
from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options, parse_weights

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext

logger = logging.getLogger(__name__)


def _parse_named_weights(text: str) -> list[float] | dict[str, float]:
    if "=" not in text:
        return parse_weights(text)
    pairs = [pair.rpartition("=") for pair in text.split(",")]
    weights = {name.strip(): parse_weights(value)[0] for name, _, value in pairs}
    if "" in weights or len(weights) < len(pairs):
        raise click.BadParameter(f"expected one NAME=NUMBER for each objective, not {text!r}")
    return weights


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--canary", is_flag=True, help="Serve it only to rollout.canary_share of users.")
@click.option(
    "--weights",
    type=_parse_named_weights,
    metavar="W1,W2,...",
    help="Deploy these production weights instead of a run. NAME=W,... also names the objectives.",
)
@add_lake_options
def promote(
    context: StepContext,
    run_id: str | None,
    canary: bool,
    weights: list[float] | dict[str, float] | None,
) -> None:
    """Serve RUN whatever its verdict, as a recorded manual choice.

    RUN is a run id or "latest". The default is the run that awaits approval.
    """
    from safro_pipeline.steps.production import promote_weights
    from safro_pipeline.steps.promotion import promote_manually

    if weights:
        if run_id or canary:
            raise click.UsageError("--weights takes neither RUN nor --canary.")
        promote_weights(context, weights)
        return
    run = promote_manually(context, run_id, canary)
    role = "the canary" if canary else "promoted by hand"
    logger.info(f"Run {run.run_id} is {role}. Its verdict: {run.verdict or 'none yet'}.")
