"""From the `examples` table to an evaluated bundle, or to a model of the user's own."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from training.data.loader import create_batch_reader, create_data_loader
    from training.data.petastorm_adapter import import_petastorm

__all__ = ["create_batch_reader", "create_data_loader", "import_petastorm"]


def __getattr__(name: str) -> Any:
    # Imported lazily: every command imports `training.settings`, and few need torch.
    if name not in __all__:
        raise AttributeError(f"module 'training' has no attribute {name!r}")
    module = "petastorm_adapter" if name == "import_petastorm" else "loader"
    return getattr(importlib.import_module(f"training.data.{module}"), name)
