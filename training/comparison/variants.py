"""The variants of the comparison, as changes to the user's settings.

Every variant but `paper-unconstrained` trains within the user's guardrail limits.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from training.settings import PAPER_PRESET, RewardSettings, RunSettings, TrainingSettings

VariantGroup = Literal["methods", "ablations", "sweeps"]

# The sweeps: each value of the setting, and the variant that has it.
GROUP_SIZES = {2: "G-2", 4: "G-4", 8: "G-8", 16: "paper", 32: "G-32"}
ENTROPIES = {
    0: "entropy-0",
    0.01: "entropy-0.01",
    0.05: "paper",
    0.1: "entropy-0.1",
    0.3: "entropy-0.3",
}
ENGAGEMENT_WEIGHTS = {0: "satisfaction-alone", 1: "default"} | {
    weight: f"engagement-{weight}" for weight in (2, 4, 8, 16)
}
LEARNING_RATES = (0.001, 0.003, 0.01)  # every method's tuning budget


class Variant(NamedTuple):
    group: VariantGroup
    changes: dict[str, Any]  # keys of [reward] and [training], which share none
    tuned_as: str | None  # the variant whose tuned learning rate it takes

    def build_settings(self, base: RunSettings, learning_rate: float | None) -> RunSettings:
        """Return `base` with this variant's changes."""
        changes = _DEFAULTS | self.changes
        if learning_rate:
            changes["learning_rate"] = learning_rate
        reward = {key: changes.pop(key) for key in RewardSettings.model_fields if key in changes}
        return base.with_changes({"reward": reward, "training": changes})


_PAPER = {
    "engagement_weight": 1,
    "satisfaction_weight": 1,
    # All variants share one reward model, and so the lake's target.
    **{key: value for key, value in PAPER_PRESET["reward"].items() if key != "target"},
    **PAPER_PRESET["training"],
    "constrained": True,
}
# The keys that define a variant are reset, so that its name means the same under any settings.
_DEFAULTS = {
    key: value
    for key, value in (RewardSettings().model_dump() | TrainingSettings().model_dump()).items()
    if key in _PAPER
}

_TUNED: dict[str, dict[str, Any]] = {
    "ddpg": {"method": "ddpg"},
    "rlur": {"method": "rlur"},
    "auro": {"method": "auro"},
    "grpo": _PAPER | {"method": "grpo", "traf": False},
    "grpo-traf": _PAPER | {"method": "grpo"},
    "drpo": _PAPER | {"traf": False},
    "paper": _PAPER,
    "default": {},
}
_ABLATIONS: dict[str, dict[str, Any]] = {
    "paper-unconstrained": {"constrained": False},
    "paper-engagement-alone": {"satisfaction_weight": 0},
    "paper-satisfaction-alone": {"engagement_weight": 0},
    "paper-modelled-engagement": {"engagement_source": "modelled"},
    "paper-common-scale": {"common_scale": True},
    "paper-both": {"engagement_source": "modelled", "common_scale": True},
}
_METHODS = {
    "production": Variant("methods", {"method": "production"}, None),
    "best-fixed": Variant("methods", {"method": "fixed", "engagement_weight": 0}, None),
    **{name: Variant("methods", changes, name) for name, changes in _TUNED.items()},
    "satisfaction-alone": Variant("methods", {"engagement_weight": 0}, "default"),
}


def _build_sweep(method: str, key: str, names: Mapping[Any, str]) -> dict[str, Variant]:
    return {
        name: Variant("sweeps", _TUNED[method] | {key: value}, method)
        for value, name in names.items()
        if name not in _METHODS
    }


VARIANTS = {
    **_METHODS,
    **{name: Variant("ablations", _PAPER | change, "paper") for name, change in _ABLATIONS.items()},
    **_build_sweep("paper", "group_size", GROUP_SIZES),
    **_build_sweep("paper", "entropy", ENTROPIES),
    **_build_sweep("default", "engagement_weight", ENGAGEMENT_WEIGHTS),
}
