"""The whole pipeline on a simulated log, and the true metrics of the policy that it trains."""

from etl.tables.lake import Lake
from safro import Ranker
from safro.errors import LakeStateError
from safro.lake import storage
from safro_cli.simulator.log import write_log
from safro_cli.simulator.serving import create_fixed_policy, served_by
from safro_cli.simulator.sessions import simulate_sessions
from safro_cli.simulator.truth import Yardstick
from safro_cli.simulator.world import OBJECTIVES, World
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.report.page import write_report
from safro_pipeline.settings import merge_settings
from safro_pipeline.steps.check import check_lake
from safro_pipeline.steps.insights import update_insights
from safro_pipeline.steps.label import label_logs
from safro_pipeline.steps.train import train_challenger

EXPLORE = 0.2
# Simulated users reformulate by adding words, so the demo downloads no text model.
_SETTINGS = {"labels": {"related": "lexical"}, "fusion": {"objectives": list(OBJECTIVES)}}


def run_demo(context: StepContext, users: int, days: int, seed: int) -> str:
    """Return the report's location. A second call completes an interrupted demo."""
    lake = context.lake
    log_name = f"simulated-{users}-users-{days}-days-seed-{seed}"
    if (names := storage.list_names(lake.location)) and log_name not in names:
        raise LakeStateError(
            f"{lake.location} holds something other than this demo, and simulated users must not "
            "mix with it. Name a new directory."
        )
    context.add_overrides(merge_settings(_SETTINGS, context.overrides))
    log = lake.get_path(log_name)
    with log_step(f"Simulating {users:,} users for {days} days"):
        serve = create_fixed_policy(explore=EXPLORE, seed=seed)
        write_log(simulate_sessions(World(), serve, users, days, seed), log)
    label_logs(context, [log])
    check_lake(context)
    if not lake.registry.read_promotion_state().promoted:
        train_challenger(context, seed)
    update_insights(context)
    return write_report(context)


def describe_true_metrics(lake: Lake, seed: int) -> list[str]:
    """Return lines that compare the newest policy with its references, on new simulated users."""
    yardstick, policy = (
        Yardstick(World(), seed=seed),
        served_by(Ranker.load(lake.location, "latest")),
    )
    best_fixed = yardstick.best_fixed
    rows = {
        "the logging weights": create_fixed_policy(),
        f"the best fixed weights with no guardrails, {best_fixed}": create_fixed_policy(best_fixed),
        "the trained policy": policy,
    }
    lines = ["True satisfaction of new simulated users, and true change in feedback per search:"]
    for name, serve in rows.items():
        changes = yardstick.compute_guardrail_changes(serve).items()
        details = ", ".join(f"{metric} {change:+.1%}" for metric, change in changes if change)
        lines.append(f"  {yardstick.satisfaction(serve):.3f}  {name}{details and ': '}{details}")
    oracle = "the best weights for each hidden intent and device, with no guardrails"
    return [*lines, f"  {yardstick.reachable:.3f}  {oracle}"]
