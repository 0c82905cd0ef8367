"""`safro experiment`."""

import math
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING

import click

from safro_cli.options import DAY, add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


def _parse_shares(
    _context: click.Context, _option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, float]:
    shares = {}
    for text in texts:
        arm, _, number = text.rpartition("=")
        with suppress(ValueError):
            shares[arm] = float(number)
        if not arm or not 0 < shares.get(arm, 0) < math.inf:
            raise click.BadParameter(f"{text!r} is not an arm and its share, as in control=0.9.")
    return shares


@click.command()
@click.argument("arms", metavar="ASSIGNMENTS")
@click.option("--start", type=DAY, required=True, help="The first day on which the arms differed.")
@click.option("--end", type=DAY, help="The last such day.  [default: the lake's newest]")
@click.option("--control", metavar="ARM", help="[default: control, or else the first by name]")
@click.option(
    "--split",
    multiple=True,
    callback=_parse_shares,
    metavar="ARM=SHARE",
    help="Each arm's intended share of the users.  [default: equal]",
)
@click.option("--metric", metavar="NAME", help="The primary metric.  [default: active_days]")
@click.option("--json", "as_json", is_flag=True, help="Print the readout as JSON.")
@add_lake_options
def experiment(
    context: StepContext,
    arms: str,
    start: datetime,
    end: datetime | None,
    control: str | None,
    split: dict[str, float],
    metric: str | None,
    as_json: bool,
) -> None:
    """Read out an A/B test. ASSIGNMENTS is a table of user_id, arm and optionally exposed_at."""
    from safro_pipeline.report.experiment import build_experiment_section, build_gap_table
    from safro_pipeline.steps.experiment import read_out_experiment

    if metric:
        context.add_overrides({"experiment": {"primary_metric": metric}})
    last_day = end.date() if end else None
    readout = read_out_experiment(context, arms, start.date(), last_day, control, split)
    if as_json:
        click.echo(readout.model_dump_json(indent=1))
        return
    curves = [
        build_gap_table(arm).format_text() for arm in readout.comparisons if arm.retention_gap
    ]
    click.echo("\n\n".join([build_experiment_section(readout).format_text(), *curves]))
