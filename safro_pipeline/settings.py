"""Resolving settings: the defaults, then those that the lake stores, the file, and `--set`."""

import difflib
import os
import tomllib
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import ErrorDetails

from etl.feedback.rules import FeedbackRules
from etl.jobs.study.settings import StudySettings
from etl.settings import (
    USUAL_OBJECTIVES,
    ExampleSettings,
    InputSettings,
    LabelSettings,
    SparkSettings,
    TimeZone,
    UserFeatureSettings,
)
from expectations.settings import QualitySettings
from expectations.suite_files import inline_suite_files
from safro.errors import SettingsError
from safro.feedback_settings import FeedbackSettings
from safro.fusion_settings import MAX_OBJECTIVES, MIN_OBJECTIVES, FusionSettings
from safro.lake.manifest import Manifest
from safro.lake.promotion_state import PromotionState
from safro.settings import SettingsSection, describe_bad_setting, read_settings_file
from safro_pipeline.analysis.experiment.settings import ExperimentSettings
from safro_pipeline.retention_settings import RetentionSettings
from safro_pipeline.rollout.settings import RolloutSettings
from training.settings import (
    EvaluationSettings,
    GuardrailSettings,
    RewardSettings,
    TrainingSettings,
)

SettingsDict = dict[str, Any]


class Settings(SettingsSection):
    timezone: TimeZone = Field(
        "UTC", description="Where days begin, and the zone of times that carry none."
    )
    input: InputSettings = InputSettings()
    feedback: dict[str, FeedbackSettings] = {}  # by objective
    labels: LabelSettings = LabelSettings()
    examples: ExampleSettings = ExampleSettings()
    user_features: UserFeatureSettings = UserFeatureSettings()
    quality: QualitySettings = QualitySettings()
    spark: SparkSettings = SparkSettings()
    retention: RetentionSettings = RetentionSettings()
    fusion: FusionSettings = FusionSettings()
    reward: RewardSettings = RewardSettings()
    training: TrainingSettings = TrainingSettings()
    guardrails: GuardrailSettings = GuardrailSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    rollout: RolloutSettings = RolloutSettings()
    study: StudySettings = StudySettings()
    experiment: ExperimentSettings = ExperimentSettings()

    @property
    def feedback_rules(self) -> FeedbackRules:
        """The rules without any maturity, which `resolve_feedback_rules` measures."""
        return FeedbackRules(self.input.attribution_window_s, self.feedback)

    def get_label_definition(self) -> SettingsDict:
        """Return the settings that define a lake's labels."""
        return self.model_dump(mode="json", include={"timezone", "labels"})


def resolve_settings(
    manifest: Manifest | None,
    overrides: SettingsDict,
    restate: bool = False,
    state: PromotionState | None = None,
) -> Settings:
    """Return the defaults, overlaid with the manifest's settings and then with `overrides`.

    The production weights of `state` are the default ones, with their transforms and scales.
    Unless `restate`, raise SettingsError if `overrides` changes the label definition.
    """
    stored = manifest.settings if manifest else {}
    fusion = _resolve_fusion(manifest, overrides)
    if state and state.production and fusion.get("objectives"):
        is_positional = not (manifest and manifest.weight_objectives)
        applied = _apply_production(fusion, state, is_positional)
        fusion = merge_settings(applied, overrides.get("fusion", {}))
    settings = validate_settings({**merge_settings(stored, overrides), "fusion": fusion})
    differences = list(describe_differences(stored, settings.get_label_definition()))
    if differences and not restate:
        raise SettingsError(
            "These settings differ from the ones that define this lake's labels:\n  "
            + "\n  ".join(differences)
            + "\nLeave them out, or run `safro label --restate` with them to relabel the lake."
        )
    return settings


def attach_settings(manifest: Manifest, overrides: SettingsDict) -> Manifest:
    """Return `manifest` with the settings that later commands inherit."""
    settings = resolve_settings(manifest, overrides, restate=True)
    stored = settings.get_label_definition() | {
        "input": {"attribution_window_s": settings.input.attribution_window_s},
        "fusion": _resolve_fusion(manifest, overrides),
    }
    stored["fusion"].pop("production_weights", None)  # the deployment record has them
    if settings.user_features.table:
        stored["user_features"] = settings.user_features.model_dump(mode="json")
    weight_orders = manifest.get_weight_orders(settings.fusion.objectives)
    return manifest.with_changes(settings=stored, weight_orders=weight_orders)


def _resolve_fusion(manifest: Manifest | None, overrides: SettingsDict) -> SettingsDict:
    """Return every [fusion] key that was ever set, but those that describe former objectives."""
    stored = manifest.settings.get("fusion", {}) if manifest else {}
    fusion_overrides = overrides.get("fusion", {})
    if not isinstance(fusion_overrides, dict):
        raise SettingsError("Bad setting fusion: it must be a table.")
    objectives = fusion_overrides.get("objectives") or None
    if isinstance(objectives, list | tuple) and stored.get("objectives") not in (None, objectives):
        stored = FusionSettings.model_validate(stored).dump_for_objectives([*map(str, objectives)])
        stored.pop("production_weights", None)  # the deployment record has them
    fusion = merge_settings(stored, fusion_overrides)
    if manifest and not fusion.get("objectives"):
        is_usual = set(manifest.objectives) == set(USUAL_OBJECTIVES)
        logged = manifest.weight_objectives or (
            USUAL_OBJECTIVES if is_usual else manifest.objectives
        )
        if MIN_OBJECTIVES <= len(logged) <= MAX_OBJECTIVES:
            fusion["objectives"] = list(logged)
    return fusion


def _apply_production(
    fusion: SettingsDict, state: PromotionState, is_positional: bool
) -> SettingsDict:
    """Return the stored [fusion] keys with the deployed weights, transforms and scales."""
    production, objectives = state.production, fusion["objectives"]
    assert production
    if not isinstance(objectives, list | tuple):
        return fusion  # validation names the fault
    is_reordered = set(objectives) == set(production.objectives)
    if is_positional and is_reordered and not state.is_production_final:
        # The log does not name the inferred weights, so `objectives` may correct their order.
        return fusion | {"production_weights": production.production_weights}
    deployed = production.dump_for_objectives(objectives)
    applied = fusion | {"production_weights": deployed["production_weights"]}
    for key in ("transforms", "scales"):
        others = {k: v for k, v in fusion.get(key, {}).items() if k not in production.objectives}
        applied[key] = others | deployed.get(key, {})
    return applied


def read_config(config: str | None) -> SettingsDict:
    """Return the settings in the file `config`, not yet validated."""
    settings = read_settings_file(config) if config else {}
    inline_suite_files(settings, os.path.dirname(config or ""))
    return settings


def apply_assignments(overrides: SettingsDict, assignments: Sequence[str]) -> SettingsDict:
    """Return `overrides` overlaid with each `--set` of `assignments`."""
    for assignment in assignments:
        overrides = merge_settings(overrides, _parse_assignment(assignment))
    inline_suite_files(overrides)
    return overrides


def validate_settings(tree: SettingsDict) -> Settings:
    """Return `tree` as Settings, or raise SettingsError that names each invalid key."""
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        raise SettingsError(
            "\n".join(_describe_error(problem) for problem in error.errors())
        ) from None


def merge_settings(base: SettingsDict, changes: SettingsDict) -> SettingsDict:
    """Return `base` overlaid with `changes`, recursively."""
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merge_settings(base[key], value) if nested else value
    return result


def describe_differences(
    stored: SettingsDict, overrides: SettingsDict, prefix: str = ""
) -> Iterator[str]:
    """Yield a line for each key that has different values in the two."""
    for key, value in overrides.items():
        if isinstance(value, dict):
            yield from describe_differences(stored.get(key, {}), value, f"{prefix}{key}.")
        elif key in stored and stored[key] != value:
            yield f"{prefix}{key}: the lake has {stored[key]!r}, not {value!r}"


def _parse_assignment(assignment: str) -> SettingsDict:
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise SettingsError(f"--set takes section.key=value, not {assignment!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # the shell has usually removed the quotes of a string
    for name in reversed(key.strip().split(".", 2 if key.startswith("spark.conf.") else -1)):
        value = {name.strip('"'): value}
    return value


def _describe_error(problem: ErrorDetails) -> str:
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        return describe_bad_setting(name, problem)
    suggestions = difflib.get_close_matches(name, list(_list_setting_names(Settings())), n=1)
    return f"Unknown setting {name}." + (f" Did you mean {suggestions[0]}?" if suggestions else "")


def _list_setting_names(section: BaseModel, prefix: str = "") -> Iterator[str]:
    for key, value in section:
        yield prefix + key
        if isinstance(value, BaseModel):
            yield from _list_setting_names(value, f"{prefix}{key}.")
