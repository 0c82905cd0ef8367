"""Error rates and power of the real analysis and rollout rule, with daily looks. No Spark.

python -m benchmarks.rollout_calibration [--runs 1000] [--searches 1.8] [SCENARIO...]

Every run draws a new assignment over one of several synthetic populations. Each model's effect is
then applied to the sums of the arm that it serves.
"""

from collections import Counter

import click

from tests.support.synthetic_rollouts import SCENARIOS, run_rollout


@click.command()
@click.argument("scenarios", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--runs", default=1000)
@click.option("--searches", default=1.8, help="Per user and day.")
def main(scenarios: tuple[str, ...], runs: int, searches: float) -> None:
    """Print the share of runs that end in each way, and their mean length. `rollout` promotes."""
    for name in scenarios or SCENARIOS:
        counts, day_totals = Counter[str](), Counter[str]()
        for seed in range(runs):
            event, day_count = run_rollout(seed, SCENARIOS[name], searches)
            counts[event] += 1
            day_totals[event] += day_count
        shares = (
            f"{event} {count / runs:.1%} (day {day_totals[event] / count:.0f})"
            for event, count in sorted(counts.items())
        )
        print(f"{name}, {runs} runs: {', '.join(shares)}", flush=True)


if __name__ == "__main__":
    main()
