"""The public names that a serving process imports."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from safro.decision import Decision, Decisions
    from safro.fusion_settings import FusionSettings
    from safro.published_history import Histories
    from safro.ranker import Ranker

__all__ = ["Decision", "Decisions", "FusionSettings", "Histories", "Ranker"]

# ONNX Runtime reads this when it is imported, and every module that imports it imports this one.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_MODULES = {
    "Decision": "decision",
    "Decisions": "decision",
    "FusionSettings": "fusion_settings",
    "Histories": "published_history",
    "Ranker": "ranker",
}


def __getattr__(name: str) -> Any:
    # Imported lazily: every command imports this package, and most need no NumPy.
    if name not in _MODULES:
        raise AttributeError(f"module 'safro' has no attribute {name!r}")
    return getattr(importlib.import_module(f"safro.{_MODULES[name]}"), name)
