"""stored_settings.json: the settings that outlive the command that named them, and their history.

It is written under the lock of the deployment record, so a rollback never waits for training.
"""

import json
import logging
import operator
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel, Field

from etl.tables.lake import Lake
from etl.tables.lock import acquire_lock
from safro.lake import layout, storage
from safro.lake.records import read_record
from safro_pipeline.settings import Settings, SettingsDict, merge_settings, validate_settings

logger = logging.getLogger(__name__)

STORED_SETTINGS_FORMAT = 3
_MAX_CHANGES = 1000
# Stored from --config. The patterns match dotted keys.
_SAFETY_KEYS = ("guardrails.*", "rollout.*", "retention.*", "quality.*", "feedback.*")
# Stored from --set too, because they define the labels or the examples.
_DATA_KEYS = (
    *("input.anonymous_ids", "examples.*"),
    *("feedback.*.aggregation", "feedback.*.window_days"),
)


def _has_lost_item(old: list[Any] | None, new: list[Any] | None) -> bool:
    return any(item not in (new or ()) for item in old or ())


# Whether a change from the first value to the second removes protection.
_LOOSENING_TESTS: dict[Callable[[Any, Any], bool], tuple[str, ...]] = {
    operator.lt: (
        *("guardrails.*", "rollout.canary_share", "rollout.max_canary_share"),
        *("quality.max_deviations", "quality.min_change", "quality.min_history_days"),
    ),
    operator.gt: (
        *("rollout.approval", "rollout.holdback_share", "rollout.min_*", "rollout.ramp_days"),
        *("rollout.monitor_days", "retention.*_days", "retention.*_count"),
    ),
    _has_lost_item: (
        *("quality.expectations", "quality.suites.*"),
        *("retention.pinned_runs", "input.anonymous_ids"),
    ),
}


class SettingChange(BaseModel):
    """One change of a setting in force."""

    at: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    key: str
    old: str
    new: str
    is_looser: bool
    is_stored: bool  # False if it lasted one command

    def __str__(self) -> str:
        action = "Loosened" if self.is_looser else "Changed"
        duration = "stored in the lake" if self.is_stored else "for one command"
        return f"{action} {self.key} from {self.old} to {self.new}, {duration}."


class StoredSettings(BaseModel):
    """The keys that users have named. All others follow the defaults."""

    format_version: int = STORED_SETTINGS_FORMAT
    values: SettingsDict = {}
    changes: list[SettingChange] = []  # oldest first


def read_stored_settings(lake: Lake) -> StoredSettings:
    """Return what the lake stores, which may be nothing."""
    location = lake.get_path(layout.STORED_SETTINGS_FILE)
    return read_record(StoredSettings, location, STORED_SETTINGS_FORMAT) or StoredSettings()


def store_settings(lake: Lake, config: SettingsDict, overrides: SettingsDict) -> None:
    """Store a command's lasting settings, and log and record each change.

    `config` is its settings file, and `overrides` that file overlaid with `--set`. A loosening
    that lasts one command is recorded too.
    """
    if not (requested := _select_keys(overrides, _SAFETY_KEYS + _DATA_KEYS)):
        return
    lasting = merge_settings(
        _select_keys(config, _SAFETY_KEYS), _select_keys(overrides, _DATA_KEYS)
    )
    with acquire_lock(lake.get_path("models")) as lock:
        stored = read_stored_settings(lake)
        values = merge_settings(stored.values, lasting)
        temporary = _iter_changes(values, merge_settings(values, requested), is_stored=False)
        changes = [
            *_iter_changes(stored.values, values, is_stored=True),
            *(change for change in temporary if change.is_looser),
        ]
        if changes or values != stored.values:
            history = [*stored.changes, *changes][-_MAX_CHANGES:]
            record = StoredSettings(values=values, changes=history).model_dump(mode="json")
            lock.confirm_ownership()
            storage.write_json(lake.get_path(layout.STORED_SETTINGS_FILE), record)
    for change in changes:
        logger.info(str(change))


def select_settings_in_force(settings: Settings) -> SettingsDict:
    """Return the value of every setting that a lake can store here, by dotted key."""
    tree = _select_keys(settings.model_dump(mode="json"), _SAFETY_KEYS + _DATA_KEYS)
    return {".".join(path): value for path, value in _iter_leaves(tree)}


def format_setting(value: Any) -> str:
    """Return `value` as JSON. Expectations are only counted, since they may quote queries."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return f"a list of {len(value)}"
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _iter_changes(
    before: SettingsDict, after: SettingsDict, is_stored: bool
) -> Iterator[SettingChange]:
    old_values, new_values = (
        select_settings_in_force(validate_settings(tree)) for tree in (before, after)
    )
    for key, new in new_values.items():
        is_limit = key.startswith("guardrails.limits.")
        old = old_values.get(key, old_values["guardrails.max_loss"] if is_limit else None)
        if old != new:
            yield SettingChange(
                key=key,
                old=format_setting(old),
                new=format_setting(new),
                is_looser=any(
                    is_looser(old, new)
                    for is_looser, patterns in _LOOSENING_TESTS.items()
                    if _matches_key(key, patterns)
                ),
                is_stored=is_stored,
            )


def _select_keys(tree: SettingsDict, patterns: tuple[str, ...]) -> SettingsDict:
    selected: SettingsDict = {}
    for path, value in _iter_leaves(tree):
        if _matches_key(".".join(path), patterns):
            for name in reversed(path):
                value = {name: value}
            selected = merge_settings(selected, value)
    return selected


def _matches_key(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _iter_leaves(tree: SettingsDict, *path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _iter_leaves(value, *path, name)
        else:
            yield (*path, name), value
