"""Accepting that a score's scale changed, which restarts its drift history and training's days."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from zoneinfo import ZoneInfo

from safro.assignment import PRODUCTION
from safro.errors import InputError
from safro_pipeline.context import StepContext
from safro_pipeline.run_record import RunRegistry
from safro_pipeline.steps.migrate import migrate_lake

logger = logging.getLogger(__name__)

_MIN_TRAINING_SEARCHES = 500  # so that each split has enough for a data profile


def accept_rescaling(context: StepContext, scores: Sequence[str], day: date) -> None:
    """Record that the scale of `scores` changed during `day`, and log what that affects."""
    if unknown := [name for name in scores if name not in context.manifest.objectives]:
        raise InputError(
            f"The log has no score named {', '.join(unknown)}. Its scores are: "
            f"{', '.join(context.manifest.objectives) or 'none'}."
        )
    if day > datetime.now(ZoneInfo(context.settings.timezone)).date():
        raise InputError(f"--day {day} is in the future. Accept a rescaling on its day, or later.")
    with context.lock_lake():
        migrate_lake(context)
        rescalings = context.manifest.rescalings | dict.fromkeys(scores, day)
        context.publish_manifest(context.manifest.with_changes(rescalings=rescalings))
    names = ", ".join(scores)
    logger.info(f"The drift check and training now read {names} only from the days after {day}.")
    if models := [model for model, read in get_served_scores(context).items() if read & {*scores}]:
        logger.warning(
            f"Warning: these now receive the new scale of {names}, which changes their rankings "
            f"if they were tuned on the old one: {', '.join(models)}. `safro rollback` withdraws a "
            "model. `safro promote --weights W1,W2,... --set "
            f"fusion.scales.{scores[0]}=FACTOR` converts the score for the production weights."
        )


def get_served_scores(context: StepContext) -> dict[str, set[str]]:
    """Return the scores that the production weights and each served model read, by its name."""
    state, registry = context.promotion_state, RunRegistry(context.lake.location)
    scores = {PRODUCTION: set(state.production.objectives)} if state.production else {}
    for run_id in filter(None, (state.promoted, state.canary)):
        scores[run_id] = set(registry.get_trained_run(run_id).settings.fusion.objectives)
    return scores


def describe_acceptance(context: StepContext, drift_days: Mapping[str, date]) -> str:
    """Return a sentence with the command that accepts the result of `find_drifted_scores`."""
    options = ["--day", str(max(drift_days.values())), "--lake", context.lake.location]
    command = shlex.join(["safro", "accept", *drift_days, *options])
    return f"If the scale of {', '.join(drift_days)} changed on purpose, run `{command}`."


def find_training_delay(context: StepContext) -> str | None:
    """Return why training must wait for searches on an objective's new scale, or None."""
    manifest = context.manifest
    rescaling_day = manifest.get_rescaling_day(context.settings.fusion.objectives)
    count = sum(stats.labelled for day, stats in manifest.days.items() if day > rescaling_day)
    if rescaling_day == date.min or count >= _MIN_TRAINING_SEARCHES:
        return None
    return (
        f"an objective was rescaled on {rescaling_day}, and later days have {count:,} of the "
        f"{_MIN_TRAINING_SEARCHES} labelled searches that training needs"
    )
