"""Error rates of `safro experiment` in A/A tests that have the faults of real data. No Spark.

python -m benchmarks.readout_calibration [--runs 300] [SCENARIO...]

A scenario edits a synthetic test in place. The real assignment rules and analysis read it out.
"""

import click
import numpy as np

from safro_pipeline.analysis.experiment.result import ArmComparison
from safro_pipeline.settings import Settings
from tests.support.synthetic_experiments import SCENARIOS, create_test, read_out_test


def find_errors(result: ArmComparison) -> dict[str, bool]:
    """Return which errors the readout of an A/A test makes."""
    statuses = {check.status for check in result.guardrails.values()}
    intervals = {name: result.metrics[name].fixed_horizon for name in result.metrics}
    return {
        "a verdict": result.verdict != "inconclusive",
        "a suspect guardrail": bool(statuses & {"suspect", "violated"}),
        **{
            f"{name} misses 0": bool((interval := intervals[name]) and interval.excludes_zero)
            for name in ("active_days", "click_per_search", "revenue_per_user")
        },
    }


@click.command()
@click.argument("scenarios", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--runs", default=300)
def main(scenarios: tuple[str, ...], runs: int) -> None:
    """Print the share of readouts with each error. The intervals are the fixed-horizon ones."""
    settings = Settings()
    for scenario in scenarios or SCENARIOS:
        errors = []
        for seed in range(runs):
            SCENARIOS[scenario](test := create_test(seed))
            errors.append(find_errors(read_out_test(test, settings)))
        rates = (f"{name} {np.mean([run[name] for run in errors]):.1%}" for name in errors[0])
        print(f"{scenario}, {runs} runs: {', '.join(rates)}", flush=True)


if __name__ == "__main__":
    main()
