"""The [rollout] section."""

from typing import Literal

from pydantic import Field

from safro.settings import SettingsSection


class RolloutSettings(SettingsSection):
    """How a challenger reaches users, and how long it is tested."""

    canary_share: float = Field(
        0.1, gt=0, le=0.9, description="Share of users that a new canary serves."
    )
    max_canary_share: float = Field(
        0.5,
        gt=0,
        le=0.5,
        description="Share of users that a canary is ramped to. It never ramps past an equal "
        "split with the promoted model, and not at all if this is at most `canary_share`.",
    )
    holdback_share: float = Field(
        0.05,
        ge=0,
        le=0.5,
        description="Share of users who keep the production weights while a model is promoted. "
        "0 turns off the holdback, and so automatic rollback.",
    )
    approval: Literal["auto", "manual"] = Field(
        "auto",
        description='With "manual", only `safro promote` starts a canary or promotes a model. '
        "A harmful model is still withdrawn automatically.",
    )
    promote_retrained: bool = Field(
        True,
        description="A canary that was trained on twice the promoted model's searches, and is "
        "predicted to be better, need only exclude a loss of 0.01 in satisfaction against it, "
        "and show a gain against the holdback. If false, it must beat the promoted model.",
    )
    ramp_days: int = Field(3, ge=1, description="Days of evidence before a canary is ramped.")
    min_days: int = Field(7, ge=1, description="Days of evidence before a canary is promoted.")
    max_days: int = Field(
        28,
        ge=2,
        le=180,
        description="Days after which a canary that shows no gain is retired. Half as many if "
        "its estimated gain is not positive; twice as many if only a guardrail is unproved. "
        "A planned look comes every half of this.",
    )
    idle_days: int = Field(
        3, ge=1, description="Days after which a canary with no logged request is retired."
    )
    holdback_days: int = Field(
        60,
        ge=7,
        le=365,
        description="Days after which other users are drawn for the holdback, and its test "
        "restarts, so that old evidence cannot mask new harm. The draw waits for a running canary.",
    )
    monitor_days: int = Field(
        7,
        ge=0,
        le=90,
        description="Served models are scored by a model of this many newest labelled days, and "
        "withdrawn if they have gone stale. 0 turns the monitor off.",
    )
    min_compliance: float = Field(
        0.9,
        ge=0,
        le=1,
        description="Share of each arm's requests that must be served by the assigned model. "
        "Below it, `safro rollout` warns, and neither ramps nor promotes.",
    )
