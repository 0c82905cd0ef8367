"""A simulated shop that is served from a lake, and runs `safro run` once a week."""

import json
from datetime import timedelta
from typing import NamedTuple

from safro import Ranker
from safro_cli.simulator.log import START, write_log
from safro_cli.simulator.serving import served_by
from safro_cli.simulator.sessions import simulate_sessions
from safro_cli.simulator.truth import Yardstick

MAX_LOSS = 0.02  # the default guardrail, within which the reachable gain is measured
_GUARDRAIL_SEARCHES = 40_000


class Week(NamedTuple):
    """One week's true results, and the lake after the `safro run` that ends it."""

    day_count: int
    guardrail_changes: dict[str, float]  # of all that was served, exploration included
    exit_code: int
    stderr: str
    status: dict
    share_of_gain: float  # of the promoted model


def run_closed_loop(cli, directory, shop, user_count, week_count, explore, seed=0, on_week=None):
    """Return each Week, starting from the production weights. No step is manual."""
    lake, config = directory / "lake", directory / "safro.toml"
    _write_config(config, shop.fusion)
    ranker, rounds, weeks = Ranker.from_weights(shop.fusion, seed=seed), [], []

    def finish_week():
        nonlocal ranker
        day_count = 7 * (len(weeks) + 1)
        log, through = directory / f"days-to-{day_count}", START + timedelta(days=day_count - 1)
        write_log(rounds, str(log))
        rounds.clear()
        large_sample = Yardstick(shop, _GUARDRAIL_SEARCHES, day=day_count - 1)
        changes = large_sample.compute_guardrail_changes(served_by(ranker, explore))
        result = cli("run", log, "--lake", lake, "--config", config, "--through", through)
        status = json.loads(cli("status", "--lake", lake, "--json").stdout)
        ranker = Ranker.load(lake, seed=seed + day_count)
        promoted = Ranker.load(lake, status["promoted"] or "production")
        yardstick = Yardstick(shop, searches=4000, day=day_count - 1)
        share = yardstick.share_of_gain(served_by(promoted), MAX_LOSS)
        weeks.append(Week(day_count, changes, result.code, result.stderr, status, share))
        if on_week:
            on_week(weeks[-1])

    def serve_requests(requests):
        if requests.day >= 7 * (len(weeks) + 1):
            finish_week()
        return served_by(ranker, explore)(requests)

    for round_ in simulate_sessions(shop, serve_requests, user_count, 7 * week_count, seed):
        rounds.append(round_)
    finish_week()
    return weeks


def _write_config(path, fusion):
    """Name the shop's formula. Every other setting but the relatedness rule has its default."""
    transforms = ", ".join(f'{name} = "{value}"' for name, value in fusion.transforms.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f'[labels]\nrelated = "lexical"\n[fusion]\nobjectives = {json.dumps(fusion.objectives)}\n'
        f"production_weights = {json.dumps(fusion.production_weights)}\n"
        f"transforms = {{ {transforms} }}\n"
    )
