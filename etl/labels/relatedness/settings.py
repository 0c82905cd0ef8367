"""Settings that decide whether two consecutive queries are related."""

from typing import Literal

from pydantic import Field

from safro.settings import SettingsSection

DEFAULT_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class RelatednessSettings(SettingsSection):
    related: Literal["semantic", "lexical", "always"] = Field(
        "semantic", description="The rule that tells a reformulation from a quick switch."
    )
    model: str = Field(
        DEFAULT_MODEL,
        min_length=1,
        description="A sentence encoder: a directory, or `name` or `name@revision` on the hub.",
    )
    min_overlap: float = Field(
        0.2, gt=0, le=1, description="Share of character n-grams at which two queries are related."
    )
    min_cosine: float = Field(
        0.25, gt=0, le=1, description="Cosine similarity at which two queries are related."
    )
