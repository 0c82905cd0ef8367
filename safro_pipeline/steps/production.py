"""Deploying the production weights, and keeping every other command from changing them."""

import logging
from collections.abc import Mapping, Sequence

from safro.errors import InputError, SettingsError
from safro_pipeline.context import StepContext
from safro_pipeline.settings import validate_settings
from safro_pipeline.steps.promotion import edit_promotion_state

logger = logging.getLogger(__name__)


def require_deployed_formula(context: StepContext) -> None:
    """Raise SettingsError if a command's [fusion] contradicts the named production weights."""
    state, fusion = context.promotion_state, context.settings.fusion
    if context.is_trial or not (state.production and state.is_production_final):
        return
    deployed, requested = state.production.get_formula(), fusion.get_formula()
    if fusion.production_weights and requested != deployed:
        raise SettingsError(
            f"[fusion] has the production weights {fusion.describe_formula()}, but "
            f"{state.production.describe_formula()} are deployed. Nothing was changed. To deploy "
            "yours, run `safro promote --weights W1,W2,...` with these settings. Otherwise leave "
            "out fusion.production_weights, fusion.transforms and fusion.scales."
        )


def record_initial_weights(context: StepContext) -> None:
    """Record the production weights when they are first inferred from the log, or first named."""
    if context.is_trial or context.promotion_state.is_production_final:
        return
    requested = context.overrides.get("fusion", {})
    fusion = context.manifest.complete_fusion(context.settings.fusion)
    if not (fusion.objectives and fusion.production_weights):
        return
    with edit_promotion_state(context) as editor:
        if editor.state.is_production_final:
            return
        editor.state = context.lake.registry.read_stored_state()
        if inferred := editor.state.production:
            # Callers go on passing the same scores when training gets other objectives.
            is_resized = set(fusion.objectives) != set(inferred.objectives)
            if not requested or (is_resized and fusion.get_formula() == inferred.get_formula()):
                fusion = inferred
        editor.set_initial_production(fusion, bool(requested.get("production_weights")))


def promote_weights(context: StepContext, weights: Sequence[float] | Mapping[str, float]) -> None:
    """Deploy `weights` as the production weights, with the command's own [fusion] settings."""
    if not isinstance(weights, Mapping):
        weights = dict(zip(_find_objectives(context, len(weights)), weights, strict=True))
    if missing := [name for name in weights if name not in context.manifest.objectives]:
        raise InputError(
            f"--weights names {', '.join(missing)}, but the log has scores only for "
            f"{', '.join(context.manifest.objectives)}. Pass a score to the servers first."
        )
    with edit_promotion_state(context) as editor:
        deployed, requested = editor.state.production, context.overrides.get("fusion")
        base = context.settings.fusion if requested or not deployed else deployed
        keys = base.dump_for_objectives(list(weights))
        keys["production_weights"] = list(weights.values())
        fusion = context.manifest.complete_fusion(validate_settings({"fusion": keys}).fusion)
        editor.deploy_production(fusion)
    promoted = editor.state.promoted
    logger.info(
        f"The production weights are {fusion.describe_formula()}."
        + (f" They serve only the holdback while {promoted} is promoted." if promoted else "")
    )


def _find_objectives(context: StepContext, count: int) -> tuple[str, ...]:
    """Return the objectives that `count` unnamed weights belong to, or raise InputError."""
    choices = {context.settings.fusion.objectives}
    deployed = context.promotion_state.production
    if deployed and "objectives" not in context.overrides.get("fusion", {}):
        choices.add(deployed.objectives)
    if len(matches := [objectives for objectives in choices if len(objectives) == count]) != 1:
        raise InputError(
            f"--weights has {count} numbers, and the objectives are "
            f"{' or '.join(str(list(objectives)) for objectives in sorted(choices))}. "
            "Name each weight, as in --weights click=0.7,relevance=0.3."
        )
    return matches[0]
