"""A lake's training runs, and the state that says which of them is served."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import ClassVar, cast

from pydantic import BaseModel, Field, ValidationError

from safro.assignment import PRODUCTION
from safro.errors import InputError, ModelNotFoundError
from safro.fusion_settings import FusionSettings
from safro.lake import storage
from safro.lake.manifest import Manifest
from safro.lake.promotion_state import PROMOTION_FORMAT, PromotionState
from safro.lake.records import read_record

RUN_FORMAT = 2
RUN_FILE = "run.json"
LATEST = "latest"
_RUN_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:+~-]{0,249}")


class RunHeader(BaseModel):
    """The part of a run's record that serving needs. `safro_pipeline.run_record` has the rest."""

    format_version: int = RUN_FORMAT
    run_id: str
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    policy: object = None  # set once the run's bundle is complete


class _BundleHeader(BaseModel):
    fusion: FusionSettings


class Registry[Record: RunHeader = RunHeader]:
    """The runs under `<lake>/models`, and the promotion state. Readers need no lock."""

    record_type: ClassVar[type[RunHeader]] = RunHeader

    def __init__(self, lake: str | os.PathLike[str]) -> None:
        self.lake = storage.resolve_location(lake)

    def get_run_path(self, run_id: str, *names: str) -> str:
        """Return the location of a run's directory, or of `names` within it."""
        if not _RUN_ID.fullmatch(run_id) or run_id in (LATEST, PRODUCTION):
            raise InputError(
                f"{run_id!r} cannot be a run id. Use up to 250 letters, digits and _ . : + ~ -, "
                f"beginning with a letter or digit, other than {LATEST} and {PRODUCTION}."
            )
        return storage.join_path(self.lake, "models", run_id, *names)

    def get_bundle_path(self, run_id: str) -> str:
        """Return the location of a run's exported policy."""
        return self.get_run_path(run_id, "bundle")

    def find_run(self, run_id: str) -> Record | None:
        """Return a run's record, or None if there is no such run."""
        record = read_record(self.record_type, self.get_run_path(run_id, RUN_FILE), RUN_FORMAT)
        return cast("Record | None", record)

    def list_runs(self) -> list[Record]:
        """Return every run, oldest first, unfinished ones included."""
        names = storage.list_names(storage.join_path(self.lake, "models"))
        runs = (self.find_run(name) for name in names if _RUN_ID.fullmatch(name))
        return sorted((run for run in runs if run), key=lambda run: run.created)

    def get_trained_run(self, run_id: str) -> Record:
        """Return a run that has a bundle, by its id or as "latest", or raise ModelNotFoundError."""
        if run_id == LATEST:
            run = next((run for run in reversed(self.list_runs()) if run.policy), None)
        else:
            run = self.find_run(run_id)
        if run is None or run.policy is None:
            raise ModelNotFoundError(
                f"{self.lake} has no trained model {run_id!r}. "
                "`safro models` lists the runs, and `safro train` adds one."
            )
        return run

    def read_promotion_state(self) -> PromotionState:
        """Return the deployment record. Production weights that it lacks come from the manifest."""
        state = self.read_stored_state()
        if not state.production and (manifest := Manifest.find(self.lake)):
            self._add_initial_production(state, manifest)
        return state

    def read_stored_state(self) -> PromotionState:
        """Return promotion.json as it is. Before format 3 it has no production weights."""
        return read_record(PromotionState, self._state_path, PROMOTION_FORMAT) or PromotionState()

    def save_promotion_state(self, state: PromotionState) -> None:
        """Replace the deployment record, and extend its `score_layouts`."""
        previous = self.read_promotion_state()
        layouts = [*previous.score_layouts, *self._read_layouts(previous)]
        old, new = (
            each.production.objectives if each.production else () for each in (previous, state)
        )
        if set(old) == set(new) and not previous.is_production_final:
            # An order that was only inferred from the log may be corrected.
            layouts = [new if layout == old else layout for layout in layouts]
        state.score_layouts = list(dict.fromkeys([*layouts, *self._read_layouts(state)]))
        record = state.model_dump(mode="json") | {"format_version": PROMOTION_FORMAT}
        storage.write_json(self._state_path, record)

    def _read_layouts(self, state: PromotionState) -> Iterator[tuple[str, ...]]:
        """Yield the objectives of the promoted run, the production weights and the canary."""
        for policy in (state.promoted, state.production, state.canary):
            if isinstance(policy, FusionSettings):
                yield policy.objectives
            elif policy:
                location = storage.join_path(self.get_bundle_path(policy), "manifest.json")
                with suppress(FileNotFoundError, ValueError):  # or a damaged run blocks rollback
                    yield _BundleHeader.model_validate(
                        storage.read_json(location)
                    ).fusion.objectives

    def _add_initial_production(self, state: PromotionState, manifest: Manifest) -> None:
        stored = {"objectives": list(manifest.objectives), **manifest.settings.get("fusion", {})}
        if state.promoted:
            run = storage.read_json(self.get_run_path(state.promoted, RUN_FILE))
            trained = run.get("settings", {}).get("fusion", stored)
            if trained["objectives"] != stored["objectives"]:  # callers pass the model's scores
                stored = trained
        try:
            fusion = FusionSettings.model_validate(stored)
        except ValidationError:  # the log has too few or too many scores
            return
        # Once a model is served, the most logged vector may be one of its actions.
        fusion = manifest.complete_fusion(fusion.with_default_weights(state.production_weights))
        if fusion.objectives and fusion.production_weights:
            state.served.insert(0, fusion)
            state.is_production_named = bool(stored.get("production_weights"))

    @property
    def _state_path(self) -> str:
        return storage.join_path(self.lake, "promotion.json")
