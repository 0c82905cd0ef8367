"""The base of every settings model."""

from pydantic import BaseModel, ConfigDict


class SettingsSection(BaseModel):
    """One table of the settings file: frozen, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
