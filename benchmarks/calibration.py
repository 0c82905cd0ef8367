"""The promotion gate against the simulator's truth: `python -m benchmarks.calibration DIR`."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.resampled_logs import (
    EXPLORE,
    Challenger,
    ChooseWeights,
    LoggingPolicy,
    Population,
    mix_challengers,
)
from etl.tables.lake import Lake
from safro.bundle import Bundle, Policy
from safro_cli.simulator.base import BaseWorld
from safro_cli.simulator.log import write_log
from safro_cli.simulator.serving import create_fixed_policy
from safro_cli.simulator.sessions import Round, simulate_sessions
from safro_cli.simulator.shop import Shop
from safro_cli.simulator.world import World
from safro_pipeline.context import StepContext
from safro_pipeline.steps.label import label_logs
from safro_pipeline.steps.runs import load_reward_model, load_training_context
from safro_pipeline.steps.train import train_challenger
from tests.support.confounded_log import choose_confounded_weights, simulate_confounded_sessions
from training.algorithms.policy_training import fit_policy
from training.algorithms.reward_model import RewardModel, train_outcome_model
from training.context import TrainingContext
from training.data.examples import Split
from training.evaluation.axes import FIRST_METRIC, INCUMBENT, PRODUCTION_POLICY, SATISFACTION
from training.evaluation.estimators import FIRST, SECOND, estimate_doubly_robust
from training.evaluation.evaluate import create_fixed_weights
from training.evaluation.gate import GateResult, decide_verdict
from training.evaluation.significance import MAX_ACCRUED_DAYS, WINDOW_DAYS, compute_level
from training.models.export import export_bundle

FIRST_LEVEL, NIGHTLY_LEVEL = compute_level(0.05, MAX_ACCRUED_DAYS), compute_level(0.05, 1)
_ACTION_SAMPLE_STEP = 8  # the worst fixed vector is searched among every eighth action


class SimulatedLog(NamedTuple):
    world: BaseWorld
    simulate_rounds: Callable[[], Iterator[Round]]
    lossy_metric: str | None = None  # also test a policy that loses 10% of this
    choose_weights: ChooseWeights | None = None


def _create_explored_log(world: BaseWorld, users: int, days: int, metric: str) -> SimulatedLog:
    def simulate_rounds() -> Iterator[Round]:
        serve = create_fixed_policy(explore=EXPLORE, fusion=world.fusion)
        return simulate_sessions(world, serve, users, days, seed=0)

    return SimulatedLog(world, simulate_rounds, metric)


LOGS: dict[str, Callable[[], SimulatedLog]] = {
    "demo": lambda: _create_explored_log(World(), 2400, 42, "click"),
    "shop": lambda: _create_explored_log(Shop(), 2500, 28, "revenue"),
    "confounded": lambda: SimulatedLog(
        World(),
        lambda: simulate_confounded_sessions(4000, 14, EXPLORE),
        choose_weights=choose_confounded_weights,
    ),
}


@click.command()
@click.argument("directory", type=Path)
@click.option("--logs", "log_count", default=1000, show_default=True, help="Resampled logs.")
@click.option("--only", type=click.Choice(list(LOGS)), multiple=True)
def main(directory: Path, log_count: int, only: tuple[str, ...]) -> None:
    """DIRECTORY keeps the simulated lakes for the next run."""
    for name in only or LOGS:
        log = LOGS[name]()
        context, models, trained = _train_on_log(directory / name, log)
        population = Population(context, models, log.world, log.simulate_rounds())
        scenarios = _create_scenarios(context, population, log, trained, models["validation"])
        for logging_policy, challengers in scenarios:
            rng = np.random.default_rng(0)
            outcomes: dict[str, list[dict[str, float]]] = {title: [] for title in challengers}
            for _ in range(log_count):
                resampled = population.sample_log(logging_policy, rng)
                for title, challenger in challengers.items():
                    samples, metrics = resampled.build_samples(challenger), context.profile.observed
                    result = decide_verdict(samples, context.settings, metrics, FIRST_LEVEL)
                    outcomes[title].append(_score_result(result, challenger))
            for title, challenger in challengers.items():
                click.echo(f"{name}, {title}:\n{_summarize_results(outcomes[title], challenger)}")


def _train_on_log(
    directory: Path, log: SimulatedLog
) -> tuple[TrainingContext, dict[Split, RewardModel], Bundle]:
    lake = Lake(directory / "lake")
    overrides = {
        "labels": {"related": "lexical"},
        "fusion": log.world.fusion.model_dump(mode="json", exclude_unset=True),
        "guardrails": {} if log.lossy_metric else {"max_loss": 1},
    }
    if not lake.find_manifest():
        write_log(log.simulate_rounds(), str(directory / "log"))
        label_logs(StepContext(lake, overrides), [str(directory / "log")])
    run = train_challenger(StepContext(lake, overrides), run_id="calibration", promote=False)
    context = load_training_context(lake, run)
    models: dict[Split, RewardModel] = {
        "test": train_outcome_model(context)[0],
        "validation": load_reward_model(lake, run, context),
    }
    return context, models, Bundle.read(lake.registry.get_bundle_path(run.run_id))


def _create_scenarios(
    context: TrainingContext,
    population: Population,
    log: SimulatedLog,
    trained: Policy,
    reward_model: RewardModel,
) -> Iterator[tuple[LoggingPolicy, dict[str, Challenger]]]:
    production, actions = create_fixed_weights(context), context.fusion.actions.weights
    logging_policy = population.create_logging_policy(production, log.choose_weights)
    improving = population.create_challenger(trained, production)
    if not log.lossy_metric:
        yield logging_policy, {"trained policy": improving}
        return
    indices = np.arange(0, len(actions), _ACTION_SAMPLE_STEP)
    true_means = np.array(
        [population.compute_true_values(logging_policy.lists[:, i]).mean(axis=0) for i in indices]
    )

    def create_worst_challenger(target: int) -> Challenger:
        weights = actions[indices[true_means[:, target].argmin()]].tolist()
        return population.create_challenger(create_fixed_weights(context, weights), production)

    metric = FIRST_METRIC + context.profile.observed.index(log.lossy_metric)
    no_gain = mix_challengers(
        improving, create_worst_challenger(SATISFACTION), SATISFACTION, INCUMBENT, 0
    )
    lossy = mix_challengers(
        improving, create_worst_challenger(metric), metric, PRODUCTION_POLICY, -0.1
    )
    yield (
        logging_policy,
        {
            "trained policy": improving,
            "no gain": no_gain,
            f"loses 10% of {log.lossy_metric}": lossy,
        },
    )

    # The trained policy is served and explores around its own choices. A second policy, trained
    # without guardrails, gains more; mixed with production it gains nothing.
    unguarded = population.create_challenger(_train_unguarded(context, reward_model), trained)
    reverted = population.create_challenger(production, trained)
    no_gain = mix_challengers(unguarded, reverted, SATISFACTION, INCUMBENT, 0)
    yield population.create_logging_policy(trained), {"no gain over a trained incumbent": no_gain}


def _train_unguarded(context: TrainingContext, reward_model: RewardModel) -> Bundle:
    context = context.with_changes(guardrails={"max_loss": 1})
    return export_bundle(fit_policy(context, reward_model)[0], context, "unguarded")


def _score_result(result: GateResult, challenger: Challenger) -> dict[str, float]:
    satisfaction = result.satisfaction
    scores: dict[str, float] = {satisfaction.verdict: 1, "promotable": result.promotable}
    if satisfaction.pair and (gain := satisfaction.gain):
        pair, pools = satisfaction.pair, satisfaction.pools
        values = estimate_doubly_robust(pair, pools, SATISFACTION)
        widening = abs(pair.compute_pooling_correction(pools, SATISFACTION))
        nightly = (values[FIRST] - values[SECOND]).compute_interval(NIGHTLY_LEVEL, widening)
        scores["better at the nightly level"] = nightly.low > 0
        scores["gain bias"] = gain.value - challenger.true_gain
        scores["gain half-width"] = (gain.high - gain.low) / 2
        scores["gain covered"] = gain.low <= challenger.true_gain <= gain.high
    for (name, guardrail), true_change in zip(
        result.guardrails.items(), challenger.true_changes, strict=True
    ):
        if change := guardrail.change:
            scores[f"{name} passed"] = guardrail.status == "passed"
            scores[f"{name} bound passed"] = (guardrail.lower_bound or 0) >= -guardrail.max_risk
            scores[f"{name} absolute error"] = abs(change.value - true_change)
            scores[f"{name} half-width"] = (change.high - change.low) / 2
            scores[f"{name} covered"] = change.low <= true_change <= change.high
    return scores


def _summarize_results(outcomes: list[dict[str, float]], challenger: Challenger) -> str:
    totals = Counter[str]()
    for scores in outcomes:
        totals.update({name: float(value) for name, value in scores.items()})
    means = {name: total / len(outcomes) for name, total in totals.items()}
    never_later = (1 - means.get("better at the nightly level", 0)) ** (WINDOW_DAYS - 1)
    means["better on any of 30 independent nights"] = 1 - (1 - means.get("better", 0)) * never_later
    lines = [f"true gain {challenger.true_gain:+.4f}, changes {challenger.true_changes.round(3)}"]
    lines += [f"{name}: {value:.4f}" for name, value in sorted(means.items())]
    return "\n".join(f"  {line}" for line in lines)


if __name__ == "__main__":
    main()
