"""python -m benchmarks.peers CACHE_DIRECTORY [--world shop-2]... [--searches N]...

The peers have no guardrails, so SaFRO runs without them too. Each peer's configuration is chosen by
its true gain on separate requests, which no team could do; SaFRO keeps its defaults.
"""

from pathlib import Path

import click
import numpy as np

from benchmarks.peers import lightgbm_regression, vowpal_wabbit_bandit
from benchmarks.peers.features import rank_requests, read_searches
from benchmarks.worlds import (
    DAY_COUNT,
    LOG_SEED,
    UNTUNED_WORLDS,
    count_users,
    create_world,
    prepare_context,
)
from safro.fusion import rank_candidates
from safro_cli.simulator.base import SHOWN
from safro_cli.simulator.sessions import create_session_rng
from safro_cli.simulator.true_metrics import serve_bundle
from safro_cli.simulator.truth import Yardstick
from training.comparison.runner import ComparisonRunner

PEERS = {"LightGBM": lightgbm_regression, "Vowpal Wabbit": vowpal_wabbit_bandit}
TUNING_REQUESTS, TEST_REQUESTS = 800, 2500


def sample_later_requests(world, search_count):
    """Return searches by the log's own users, a week after its last day."""
    users = world.create_users(count_users(world, search_count), create_session_rng(LOG_SEED))
    rng = np.random.default_rng(2_000_000)
    indices = rng.integers(len(users.device), size=TEST_REQUESTS)
    needs, attempts = world.sample_needs(TEST_REQUESTS, rng), np.zeros(TEST_REQUESTS, int)
    return world.create_requests(users, indices, needs, attempts, DAY_COUNT + 7, rng)


def compare_learners(context, world, search_count):
    """Yield each learner's name and its shares of the gain: on other users, and on later days."""
    tuning = world.sample_requests(TUNING_REQUESTS, 3_000_000)
    samples = [
        world.sample_requests(TEST_REQUESTS, 1_000_000),
        sample_later_requests(world, search_count),
    ]
    yardsticks = [Yardstick(world, requests=requests) for requests in samples]
    runner = ComparisonRunner(context.with_changes(guardrails={"max_loss": 1}))
    serve = serve_bundle(runner.train_variant("default"))
    yield "SaFRO", [yardstick.share_of_gain(serve) for yardstick in yardsticks]

    def compute_satisfaction(choose_actions, requests):
        weights = context.fusion.actions.weights[choose_actions(rank_requests(context, requests))]
        orders = rank_candidates(context.fusion.compute_terms(requests.scores), weights)
        return world.compute_satisfaction(requests, orders[:, :SHOWN]).mean()

    log = read_searches(context)
    for name, peer in PEERS.items():
        best = max(peer.iter_policies(log), key=lambda policy: compute_satisfaction(policy, tuning))
        shares = [
            yardstick.convert_to_share(compute_satisfaction(best, requests))
            for requests, yardstick in zip(samples, yardsticks, strict=True)
        ]
        yield name, shares


@click.command(context_settings={"show_default": True})
@click.argument("cache_directory", type=Path)
@click.option("--world", "world_names", multiple=True, default=UNTUNED_WORLDS)
@click.option("--searches", "search_counts", multiple=True, default=(30_000, 150_000))
def main(cache_directory, world_names, search_counts):
    for search_count in search_counts:
        for world_name in world_names:
            world = create_world(world_name)
            context = prepare_context(cache_directory, world_name, world, search_count)
            results = (
                f"{name} {other_users:.0%}, later {later_days:.0%}"
                for name, (other_users, later_days) in compare_learners(
                    context, world, search_count
                )
            )
            print(f"{world_name}, {search_count:,} searches: {'; '.join(results)}", flush=True)


if __name__ == "__main__":
    main()
