"""Telling people that what is served has changed, or that a run awaits them."""

import logging
import os
import shlex
import subprocess

from safro.lake.promotion_state import PromotionState
from safro_pipeline.rollout.history import describe_event

logger = logging.getLogger(__name__)

_ROUTINE_EVENTS = ("production", "canary", "ramp", "retire", "holdback", "lift")
_ALERT_TIMEOUT_S = 60


def announce_changes(lake: str, before: PromotionState, after: PromotionState) -> None:
    """Send an alert for each promotion, rollback, abort and new pending approval."""
    for event in after.changes[len(before.changes) :]:
        if event.how not in _ROUTINE_EVENTS:
            _send_alert(f"{lake}: {describe_event(event)}")
    if after.awaiting_approval not in (None, before.awaiting_approval):
        _send_alert(f"{lake}: run {after.awaiting_approval} awaits approval by `safro promote`")


def _send_alert(message: str) -> None:
    """Log `message` with the prefix that the DAGs look for, and run SAFRO_ALERT with it."""
    logger.info(f"Alert: {message}")
    try:
        if command := shlex.split(os.getenv("SAFRO_ALERT", "")):
            subprocess.run(
                [*command, message], stdout=subprocess.DEVNULL, check=True, timeout=_ALERT_TIMEOUT_S
            )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        # The change is in force. The error's text may quote a secret in the command.
        logger.warning(f"Warning: SAFRO_ALERT failed with {type(error).__name__}.")
