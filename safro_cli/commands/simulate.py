"""`safro simulate`."""

import logging
from datetime import datetime

import click

from safro_cli.options import DAY, add_settings_options

logger = logging.getLogger(__name__)


@click.command()
@click.argument("out")
@click.option("--users", type=click.IntRange(1, 10_000_000), default=2000, show_default=True)
@click.option("--days", type=click.IntRange(1, 3650), default=21, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--start", type=DAY, default="2025-03-03", show_default=True, help="The first day.")
@click.option(
    "--world", type=click.IntRange(0), default=0, help="Each number has other user preferences."
)
@click.option("--shop", is_flag=True, help="Simulate a shop instead of a video site.")
@click.option("--wands", metavar="FILE", help="Take the shop's catalog from WANDS judgements.")
@click.option("--explore", type=click.FloatRange(0, 1), default=0.2, show_default=True)
@click.option("--serve", metavar="LAKE", help="Serve this lake's models.")
@add_settings_options
def simulate(
    out: str,
    users: int,
    days: int,
    seed: int,
    start: datetime,
    world: int,
    shop: bool,
    wands: str | None,
    explore: float,
    serve: str | None,
    config: str | None,
    assignments: tuple[str, ...],
) -> None:
    """Write a simulated search log to the directory OUT, one file a day."""
    from safro import Ranker
    from safro.errors import SettingsError
    from safro.lake import storage
    from safro_cli.simulator.log import write_log
    from safro_cli.simulator.serving import served_by
    from safro_cli.simulator.sessions import simulate_sessions
    from safro_cli.simulator.shop import Shop
    from safro_cli.simulator.world import World
    from safro_pipeline.progress import log_step
    from safro_pipeline.settings import (
        apply_assignments,
        merge_settings,
        read_config,
        validate_settings,
    )

    simulated = Shop(world, wands) if shop or wands else World(world)
    defaults = {"fusion": simulated.fusion.model_dump(exclude_unset=True)}
    overrides = apply_assignments(read_config(config), assignments)
    fusion = validate_settings(merge_settings(defaults, overrides)).fusion
    ranker = Ranker.load(serve, seed=seed) if serve else Ranker.from_weights(fusion, seed=seed)
    score_names = simulated.fusion.objectives
    if not set(ranker.objectives) <= set(score_names):
        raise SettingsError(
            f"The simulator's scores are {list(score_names)}, but "
            f"fusion.objectives is {list(ranker.objectives)}."
        )
    out = storage.resolve_location(out)
    if storage.list_names(out):
        raise click.UsageError(f"{out} is not empty, and two logs would mix. Name a new directory.")
    with log_step(f"Simulating {users:,} users for {days} days"):
        serve_requests = served_by(ranker, explore, score_names)
        rounds = simulate_sessions(simulated, serve_requests, users, days, seed)
        search_count = write_log(rounds, out, start.date())
    logger.info(f"Wrote {search_count:,} searches to {out}.")
