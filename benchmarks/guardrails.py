"""The true gain and guardrail changes of trained policies, in simulated worlds.

python -m benchmarks.guardrails CACHE_DIRECTORY [--world shop-2]... [--target label]...
"""

from pathlib import Path

import click

from benchmarks.worlds import UNTUNED_WORLDS, create_world, prepare_context
from safro_cli.simulator.true_metrics import serve_bundle
from safro_cli.simulator.truth import Yardstick
from training.comparison.runner import ComparisonRunner


@click.command(context_settings={"show_default": True})
@click.argument("cache_directory", type=Path)
@click.option("--world", "world_names", multiple=True, default=UNTUNED_WORLDS)
@click.option("--searches", "search_count", default=150_000)
@click.option("--policy", "policy_names", multiple=True, default=["default"])
@click.option("--target", "targets", multiple=True, default=["label", "no_quick_switch"])
def main(cache_directory, world_names, search_count, policy_names, targets):
    """Print one line per world, target and policy. A policy is a name from `safro compare`."""
    for world_name in world_names:
        world = create_world(world_name)
        context = prepare_context(cache_directory, world_name, world, search_count)
        max_loss, profile = context.settings.guardrails.max_loss, context.profile
        yardstick = Yardstick(world, seed=1_000_000)
        chosen = "no_quick_switch" if profile.counts_switches_as_failures("auto") else "label"
        print(
            f"{world_name}: true satisfaction {yardstick.logging:.3f} in production, "
            f"{yardstick.compute_reachable(max_loss):.3f} reachable; auto is {chosen} "
            f"({profile.switch_similarity})"
        )
        for target in targets:
            runner = ComparisonRunner(context.with_changes(reward={"target": target}))
            for policy_name in policy_names:
                serve = serve_bundle(runner.train_variant(policy_name))
                share = yardstick.share_of_gain(serve, max_loss)
                changes = yardstick.compute_guardrail_changes(serve)
                print(
                    f"  {policy_name} on {target}: {share:.0%} of the gain; "
                    + ", ".join(f"{name} {change:+.1%}" for name, change in changes.items()),
                    flush=True,
                )


if __name__ == "__main__":
    main()
