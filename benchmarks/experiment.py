"""A simulated A/B test of a lake's newest policy against the best fixed weights.

python -m benchmarks.experiment TRAINED_LAKE NEW_DIRECTORY
"""

from datetime import timedelta
from pathlib import Path

import click
import numpy as np
import pandas as pd

from etl.tables.lake import Lake
from safro import Ranker
from safro_cli.simulator.log import START, format_user_id, write_log
from safro_cli.simulator.serving import create_ab_policy, create_fixed_policy, served_by
from safro_cli.simulator.sessions import simulate_sessions
from safro_cli.simulator.truth import Yardstick
from safro_cli.simulator.world import World
from safro_pipeline.context import StepContext
from safro_pipeline.report.experiment import build_experiment_section
from safro_pipeline.steps.experiment import read_out_experiment
from safro_pipeline.steps.label import label_logs

USER_COUNT, PRE_PERIOD_DAYS, TEST_DAYS = 4000, 7, 30
SEED = 101  # other users than the demo trains on


@click.command()
@click.argument("trained_lake")
@click.argument("directory", type=click.Path(path_type=Path))
def main(trained_lake: str, directory: Path) -> None:
    """Simulate the test, label its log, and print the readout."""
    world = World()
    best_fixed = Yardstick(world).best_fixed
    is_treated = np.random.default_rng(SEED).random(USER_COUNT) < 0.5
    policy = served_by(Ranker.load(trained_lake, "latest"))
    serve = create_ab_policy(create_fixed_policy(best_fixed), policy, is_treated, PRE_PERIOD_DAYS)
    log, arms = str(directory / "log"), str(directory / "arms.csv")
    write_log(simulate_sessions(world, serve, USER_COUNT, PRE_PERIOD_DAYS + TEST_DAYS, SEED), log)
    user_ids = map(format_user_id, range(USER_COUNT))
    assignments = {"user_id": user_ids, "arm": np.where(is_treated, "policy", "control")}
    pd.DataFrame(assignments).to_csv(arms, index=False)

    context = StepContext(Lake(directory / "lake"), {"labels": {"related": "lexical"}})
    start = START + timedelta(days=PRE_PERIOD_DAYS)
    label_logs(context, [log], through=start + timedelta(days=TEST_DAYS - 1))
    readout = read_out_experiment(context, arms, start, None, None, {})
    print(f"Control: {np.round(best_fixed, 2)}\n{build_experiment_section(readout).format_text()}")


if __name__ == "__main__":
    main()
