"""Local against uniform exploration around a trained model: its cost, and the next model's gain.

`python -m benchmarks.exploration_loop [SHOP]` trains a first model on a simulated shop, serves it
with each scheme, and trains a second model on both logs, all through the real commands.
"""

import json
import shutil
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

from safro import Ranker
from safro.bundle import read_manifest, write_manifest
from safro_cli.main import main as run_safro
from safro_cli.simulator.log import START, write_log
from safro_cli.simulator.serving import create_fixed_policy, served_by
from safro_cli.simulator.sessions import simulate_sessions
from safro_cli.simulator.shop import Shop
from safro_cli.simulator.truth import Yardstick

RATE, DAY_COUNT, FIRST_USER_COUNT, SECOND_USER_COUNT, MAX_LOSS = 0.2, 12, 1000, 2500, 0.02


def run_command(*arguments: object) -> None:
    run_safro(list(map(str, arguments)), standalone_mode=False)


def train_model(shop: Shop, lake: Path, *logs: Path) -> Path:
    """Return the directory of a bundle trained on `logs`."""
    transforms = [f"transforms.{name}={value}" for name, value in shop.fusion.transforms.items()]
    fusion = [
        f"objectives={json.dumps(shop.fusion.objectives)}",
        f"production_weights={json.dumps(shop.fusion.production_weights)}",
        *transforms,
    ]
    settings = ["--set=labels.related=lexical", *(f"--set=fusion.{value}" for value in fusion)]
    run_command("label", *logs, "--lake", lake, *settings)
    for step in ("examples", "reward-model", "policy"):
        run_command("train", "--lake", lake, "--run-id", "model", "--step", step)
    run_command("bundle", f"{lake}-bundle", "--lake", lake, "--model", "model")
    return Path(f"{lake}-bundle")


def compare_schemes(shop: Shop, directory: Path) -> list[str]:
    yardstick, first_log = Yardstick(shop, seed=99), directory / "log"
    production = create_fixed_policy(explore=RATE, fusion=shop.fusion)
    write_log(simulate_sessions(shop, production, FIRST_USER_COUNT, DAY_COUNT, 0), str(first_log))
    local = train_model(shop, directory / "first", first_log)
    uniform = shutil.copytree(local, directory / "uniform-scheme")
    changes = {"uniform_share": 1.0, "relevance": None}
    write_manifest(str(uniform), read_manifest(str(local)).model_copy(update=changes))
    first = served_by(Ranker.from_bundle(local))
    greedy_value = yardstick.satisfaction(first)
    lines = [f"first model: {yardstick.share_of_gain(first, MAX_LOSS):.0%} of the reachable gain"]
    for name, bundle in {"uniform": uniform, "local": local}.items():
        ranker, log = Ranker.from_bundle(bundle, seed=0), directory / f"log-{name}"
        cost = RATE * (greedy_value - yardstick.satisfaction(served_by(ranker, 1.0)))
        rounds = simulate_sessions(shop, served_by(ranker, RATE), SECOND_USER_COUNT, DAY_COUNT, 1)
        write_log(rounds, str(log), START + timedelta(days=DAY_COUNT))
        second = served_by(Ranker.from_bundle(train_model(shop, directory / name, first_log, log)))
        lines.append(
            f"{name}: costs {cost / (greedy_value - yardstick.logging):.1%} of the first model's "
            f"gain; second model: {yardstick.share_of_gain(second, MAX_LOSS):.0%}"
        )
    return lines


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        shop = Shop(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
        print("\n".join(compare_schemes(shop, Path(temporary_directory))))
