"""The one normalisation of context names and values, for ingestion, training and serving."""

import json
import math
import re
from collections.abc import Mapping
from datetime import date
from typing import Any

import numpy as np

Context = Mapping[str, Any]

_NAME_SEPARATORS = re.compile(r"[\W_]+")


def fold_context_name(name: str) -> str:
    """Return the key by which names match: `app.version` equals `App Version` and `app_version`."""
    return _NAME_SEPARATORS.sub("", name.lower())


def normalize_context_value(raw: Any) -> float | str:
    """Return a number or a category, equal for a logged text and the object that it came from.

    A missing or non-finite value is "". `True` and `"TRUE"` are "true", and `"12"` is 12.0.
    """
    if type(raw) is float and math.isfinite(raw):
        return raw
    value = convert_to_json(raw)
    if value is None:
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if isinstance(value, bool | str):
        value = str(value).strip()
        if value.lower() in ("true", "false"):
            return value.lower()
    try:
        number = float(value)
    except ValueError, OverflowError:
        return str(value)
    return number if math.isfinite(number) else ""


def flatten_context(context: Context, prefix: str = "") -> dict[str, Any]:
    """Return a copy of `context` in which the names of nested mappings are joined by a dot."""
    flat: dict[str, Any] = {}
    for name, value in context.items():
        if isinstance(value, dict):
            flat |= flatten_context(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def convert_to_json(value: Any) -> Any:
    """Return a copy of `value` that strict JSON can hold: NaN is None, an unknown type is text."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float | np.floating):
        # Through text, so that float32(0.1) is 0.1 as it is in a log.
        return float(str(value)) if math.isfinite(value) else None
    if isinstance(value, np.generic | np.ndarray):
        return convert_to_json(value.tolist())
    if isinstance(value, list | tuple):
        return [convert_to_json(element) for element in value]
    if isinstance(value, Mapping):
        return {str(name): convert_to_json(element) for name, element in value.items()}
    return value.isoformat() if isinstance(value, date) else str(value)
