"""How much history `safro vacuum` and `safro run` keep."""

from pydantic import Field

from safro.settings import SettingsSection


class RetentionSettings(SettingsSection):
    version_days: float = Field(
        7, ge=0, le=36_500, description="Keep table versions that were current this recently."
    )
    run_count: int = Field(
        30,
        ge=1,
        description="Keep this many of the newest training runs, besides those that are served "
        "or that a rollback or an approval would serve.",
    )
    withdrawn_days: float = Field(
        30, ge=0, le=36_500, description="Keep a run for this many days after it was last served."
    )
    pinned_runs: tuple[str, ...] = Field(
        (), description="Never delete these runs, such as one that `serve --model` names."
    )
    quality_result_count: int = Field(
        100, ge=1, description="Keep this many past validation results of each stage."
    )
