"""Starting and loading a training run, with the data and settings that it pins."""

import logging
import secrets
from datetime import UTC, datetime
from statistics import median
from typing import TYPE_CHECKING

from etl.tables.lake import Lake
from safro.errors import LakeStateError, ModelNotFoundError, SettingsError
from safro.fusion import Fusion
from safro.fusion_settings import FusionSettings
from safro.lake import storage
from safro_pipeline.context import StepContext
from safro_pipeline.run_record import Run, RunRegistry
from safro_pipeline.settings import describe_differences
from safro_pipeline.steps.production import record_initial_weights, require_deployed_formula
from training.settings import RunSettings

if TYPE_CHECKING:
    from training.algorithms.reward_model import RewardModel
    from training.context import TrainingContext

logger = logging.getLogger(__name__)

REWARD_MODEL_FILE = "reward_model.safetensors"
_MAX_LISTED_VECTORS = 5


def start_run(
    context: StepContext,
    seed: int | None,
    run_id: str | None,
    no_promote: bool = False,
) -> Run:
    """Return a new run that pins the examples and the settings.

    If `run_id` exists, or without one an unfinished run has the same inputs, return that run.
    """
    from safro_pipeline.steps.examples import publish_examples

    registry = RunRegistry(context.lake.location)
    if run_id and registry.find_run(run_id):
        return load_run(context, run_id, seed)
    require_deployed_formula(context)
    if context.settings.fusion.objectives:
        # Invalid settings are refused here, before Spark starts.
        weights = get_run_settings(context).fusion.production_weights
        is_named = "production_weights" in context.overrides.get("fusion", {})
        if weights and not (is_named or context.promotion_state.is_production_final):
            logger.info(
                f"Production weights, inferred from the log: {list(weights)}. If they are wrong, "
                "set fusion.production_weights."
            )
    publish_examples(context)
    record_initial_weights(context)
    training_context = create_training_context(context, seed or 0)
    run = Run(
        run_id=run_id or create_run_id(),
        seed=training_context.seed,
        no_promote=no_promote,
        settings=training_context.settings,
        manifest=context.manifest,
        data=training_context.profile,
    )
    for earlier in [] if run_id else registry.list_runs():
        if not earlier.evaluation and _get_inputs(earlier) == _get_inputs(run):
            logger.info(f"Resuming the unfinished run {earlier.run_id}.")
            return earlier
    return save_run(context, run)


def create_run_id() -> str:
    """Return a new id that sorts by time."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def load_run(context: StepContext, run_id: str, seed: int | None) -> Run:
    """Return a stored run. Raise SettingsError if the overrides or `seed` differ from its own."""
    run = RunRegistry(context.lake.location).find_run(run_id)
    if run is None:
        raise ModelNotFoundError(
            f"There is no run {run_id}. `safro train --step examples` starts one."
        )
    stored = run.settings.model_dump(mode="json")
    requested = {name: context.overrides[name] for name in stored if name in context.overrides}
    requested |= {} if seed is None else {"seed": seed}
    if differences := list(describe_differences({**stored, "seed": run.seed}, requested)):
        raise SettingsError(
            f"Run {run_id} began with other settings:\n  "
            + "\n  ".join(differences)
            + "\nLeave them out, or start a run with another id."
        )
    return run


def create_training_context(context: StepContext, seed: int) -> TrainingContext:
    """Return a context on the published examples, with the resolved settings."""
    from training.context import TrainingContext
    from training.data.examples import SPLITS, Examples
    from training.data.profiling import build_profile

    settings = get_run_settings(context)
    examples = Examples(context.lake.location, context.manifest.tables["examples"])
    # The profile covers all days, so it has the objectives that are not mature on recent ones.
    profile = build_profile(examples, settings)
    if first_day := context.promotion_state.change_day:
        examples = examples.select_days(first_day)
        profile.first_day = first_day
        profile.searches = {split: examples.count_searches(split) for split in SPLITS}
    earlier = RunRegistry(context.lake.location).list_runs()
    if runs := [run for run in earlier if run.evaluation and not run.no_promote]:
        profile.previous_switch_failure = runs[-1].data.counts_switches_as_failures("auto")
    return TrainingContext(examples, settings, profile, seed)


def load_training_context(lake: Lake, run: Run) -> TrainingContext:
    """Return a context on the examples that `run` pinned, whatever was published since."""
    from training.context import TrainingContext
    from training.data.examples import Examples

    if reason := lake.read_manifest().expired.get(run.examples_version):
        raise LakeStateError(
            f"Run {run.run_id} used version {run.examples_version} of the examples, through "
            f"{run.manifest.through}, which is gone: {reason}"
        )
    examples = Examples(lake.location, run.examples_version).select_days(run.data.first_day)
    return TrainingContext(examples, run.settings, run.data, run.seed)


def load_reward_model(lake: Lake, run: Run, training_context: TrainingContext) -> RewardModel:
    """Return the reward model that `run` stored."""
    from training.algorithms import reward_model

    if not run.reward_model:
        raise ModelNotFoundError(
            f"Run {run.run_id} has no reward model yet: run `--step reward-model`."
        )
    location = lake.registry.get_run_path(run.run_id, REWARD_MODEL_FILE)
    return reward_model.load_reward_model(training_context, storage.read_bytes(location))


def save_run(context: StepContext, run: Run) -> Run:
    """Store `run` under the lake's lock, and return it."""
    context.transaction.confirm_lock()
    RunRegistry(context.lake.location).save_run(run)
    return run


def get_run_settings(context: StepContext) -> RunSettings:
    """Return a new run's settings, with the production and logged weights filled in.

    Raise SettingsError if the fusion has no actions, or if the production weights are not set
    and the log has several candidates for them.
    """
    manifest, settings = context.manifest, context.settings
    is_replaced = context.is_trial and "production_weights" in context.overrides.get("fusion", {})
    production = None if is_replaced else context.promotion_state.production
    fusion = _adapt_fusion(settings.fusion, production) if production else settings.fusion
    fusion = manifest.complete_fusion(fusion)
    logged = [list(w) for w, _ in manifest.count_weights(fusion.objectives).most_common() if w]
    if logged and not fusion.production_weights:
        raise SettingsError(
            "The production weights are unknown, because no weight vector clearly dominates the "
            f"log. The most frequent are {', '.join(map(str, logged[:_MAX_LISTED_VECTORS]))}. "
            "Set fusion.production_weights: guardrails and rollbacks refer to them."
        )
    _ = Fusion(fusion).actions  # raises if there are none, or too many
    # The limit of a score that is no longer fused applies only to rollouts.
    unused_scores = set(manifest.objectives) - set(fusion.objectives)
    limits = {n: limit for n, limit in settings.guardrails.limits.items() if n not in unused_scores}
    return RunSettings(
        fusion=fusion,
        deployed_production=production,
        reward=settings.reward,
        training=settings.training,
        guardrails=settings.guardrails.model_copy(update={"limits": limits}),
        evaluation=settings.evaluation,
        feedback=settings.feedback,
    ).with_preset()


def _adapt_fusion(fusion: FusionSettings, production: FusionSettings) -> FusionSettings:
    """Return `fusion` with the deployed weights of its objectives, and 0 for the others.

    In the `relative` space, an objective that `production` lacks gets a default range: the median
    size of the production weights, of either sign.
    """
    weights = dict(zip(production.objectives, production.production_weights, strict=True))
    fusion = fusion.with_default_weights([weights.get(name, 0.0) for name in fusion.objectives])
    added = [name for name in fusion.objectives if name not in weights]
    if not added or fusion.action_space != "relative":
        return fusion
    size = median(abs(weight) for weight in weights.values() if weight)
    return fusion.model_copy(update={"ranges": dict.fromkeys(added, (-size, size)) | fusion.ranges})


def _get_inputs(run: Run) -> tuple[int, int, str]:
    return run.seed, run.examples_version, run.settings.model_dump_json()
