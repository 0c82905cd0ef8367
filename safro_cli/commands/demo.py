"""`safro demo`."""

from typing import TYPE_CHECKING

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@add_lake_options
@click.option("--users", type=click.IntRange(50, 10_000_000), default=2400, show_default=True)
@click.option("--days", type=click.IntRange(4, 3650), default=42, show_default=True)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
def demo(context: StepContext, users: int, days: int, seed: int) -> None:
    """Simulate a log, label it, train on it, and write the report."""
    from safro_cli.demo import describe_true_metrics, run_demo

    report = run_demo(context, users, days, seed)
    click.echo("\n".join(describe_true_metrics(context.lake, seed + 1)))
    click.echo(f"The report is at {report}")
