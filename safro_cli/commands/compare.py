"""`safro compare`."""

import logging
from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext

logger = logging.getLogger(__name__)


@click.command()
@add_lake_options
@click.option(
    "--seeds",
    type=click.IntRange(2, 100),
    default=5,
    show_default=True,
    help="Training seeds per policy.",
)
@click.option(
    "--only",
    multiple=True,
    metavar="NAME",
    help="methods, ablations, sweeps, or one policy. Repeat it for more.",
)
@click.option(
    "--world",
    type=click.IntRange(0),
    help="The log came from this world of `safro simulate`: add the true metrics.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def compare(
    context: StepContext,
    seeds: int,
    only: tuple[str, ...],
    world: int | None,
    as_json: bool,
) -> None:
    """Train every fusion method on this lake, at equal guardrails, and compare them.

    Nothing is promoted. An interrupted comparison resumes when it is run again.
    """
    from safro_cli.simulator.shop import Shop
    from safro_cli.simulator.true_metrics import TrueMetrics
    from safro_cli.simulator.world import World
    from safro_pipeline.comparison.plots import write_plots
    from safro_pipeline.comparison.section import build_comparison_section
    from safro_pipeline.steps.compare import compare_methods

    settings, compute_true_metrics = context.settings, None
    if world is not None:
        worlds = {World.fusion.objectives: World, Shop.fusion.objectives: Shop}
        if settings.fusion.objectives not in worlds:
            choices = " or ".join(str(list(objectives)) for objectives in worlds)
            raise click.UsageError(f"--world requires a simulator's fusion.objectives: {choices}.")
        simulated_world = worlds[settings.fusion.objectives](world)
        true_metrics = TrueMetrics(simulated_world, settings.guardrails.max_loss)
        compute_true_metrics = true_metrics.compute_metrics
    summary = compare_methods(context, seeds, only, world, compute_true_metrics)
    output_directory = context.lake.get_path("comparison")
    write_plots(summary, output_directory)
    click.echo(
        summary.model_dump_json(indent=1)
        if as_json
        else build_comparison_section(summary).format_text()
    )
    logger.info(f"The summary and the plots are in {output_directory}.")
