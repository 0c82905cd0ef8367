"""The base of every settings model, and reading the settings file."""

import tomllib
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic_core import ErrorDetails

from safro.errors import SettingsError
from safro.lake import storage


class SettingsSection(BaseModel):
    """One table of the settings file: frozen, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def read_settings_file(config: str) -> dict[str, Any]:
    """Return the tables of the TOML file `config`, not yet validated."""
    try:
        return tomllib.loads(storage.read_bytes(config).decode("utf-8-sig"))
    except FileNotFoundError:
        raise SettingsError(f"There is no settings file at {config}.") from None
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read {config} as TOML: {error}") from None


def describe_bad_setting(name: str, problem: ErrorDetails) -> str:
    """Return the message for pydantic's `problem` with the setting `name`."""
    reason = problem["msg"].removeprefix("Value error, ")
    given = "" if isinstance(problem["input"], dict) else f" = {problem['input']!r}"
    return f"Bad setting {name}{given}: {reason.rstrip('.')}."
