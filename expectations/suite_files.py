"""The suite files that `quality.suites` names. Importing this does not load Great Expectations.

A file is replaced by its expectations as the settings are read, so they are validated like those
of `quality.expectations`.
"""

import json
import os
from typing import Any

from safro.digest import digest_values
from safro.errors import SettingsError
from safro.lake import storage


def inline_suite_files(overrides: dict[str, Any], base_directory: str = "") -> None:
    """Replace each path in `quality.suites`. A relative one starts from `base_directory`."""
    quality = overrides.get("quality")
    suites = quality.get("suites") if isinstance(quality, dict) else None
    if not isinstance(suites, dict):
        return
    for table_name, path in suites.items():
        if isinstance(path, str):
            path = os.path.expanduser(path)
            location = path if "://" in path else os.path.join(base_directory, path)
            suites[table_name] = _read_suite(table_name, location)


def mark_built_in(entry: dict[str, Any]) -> None:
    """Mark an expectation of an exported suite, so that it is read back only if it was edited."""
    entry["meta"]["built_in"] = _digest_entry(entry)


def _digest_entry(entry: dict[str, Any]) -> str:
    return digest_values(entry["type"], entry.get("kwargs", {}))[:8]


def _read_suite(table_name: str, location: str) -> list[dict[str, Any]]:
    prefix = f"Bad setting quality.suites.{table_name}:"
    try:
        suite = json.loads(storage.read_bytes(location))
    except FileNotFoundError:
        raise SettingsError(f"{prefix} there is no file {location}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"{prefix} cannot read {location} as JSON: {error}") from None
    try:
        parameters = suite.get("suite_parameters") or {}
        return [
            {
                "table": table_name,
                "type": entry["type"],
                "kwargs": {
                    key: parameters[value["$PARAMETER"]] if _is_parameter(value) else value
                    for key, value in entry.get("kwargs", {}).items()
                },
                "name": (entry.get("meta") or {}).get("name"),
                "description": entry.get("description"),
                "severity": entry.get("severity", "critical"),
            }
            for entry in suite["expectations"]
            if (entry.get("meta") or {}).get("built_in") != _digest_entry(entry)
        ]
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "it has another structure"
        raise SettingsError(
            f"{prefix} {location} is no complete suite of Great Expectations 1: {cause}."
        ) from None


def _is_parameter(value: Any) -> bool:
    return isinstance(value, dict) and "$PARAMETER" in value
