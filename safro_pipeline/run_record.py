"""The full record of a training run, `models/<run id>/run.json`."""

from datetime import date
from typing import Any

from pydantic import BaseModel, model_validator

from safro.lake import storage
from safro.lake.manifest import Manifest
from safro.lake.registry import RUN_FILE, RUN_FORMAT, Registry, RunHeader
from training.data.profile import DataProfile
from training.evaluation.records import Evaluation, Verdict
from training.settings import RunSettings


class RewardModelRecord(BaseModel):
    curve: list[dict[str, float]]  # one entry per epoch


class PolicyRecord(BaseModel):
    curve: list[dict[str, float]]  # one entry per epoch
    parameters: int
    sha256: str  # of the exported graph


class Run(RunHeader):
    """Each training step writes its files first, and then its field of this record."""

    seed: int
    no_promote: bool = False  # such a run is never served automatically, and counts as no test
    settings: RunSettings
    manifest: Manifest
    data: DataProfile
    reward_model: RewardModelRecord | None = None
    policy: PolicyRecord | None = None
    evaluation: Evaluation | None = None
    refit: PolicyRecord | None = None  # fitted to all users; its bundle replaced that of `policy`

    @property
    def examples_version(self) -> int:
        return self.manifest.tables["examples"]

    @property
    def through(self) -> date:
        """The last day of the run's data."""
        return self.manifest.through or self.created.date()

    @property
    def verdict(self) -> Verdict | None:
        return self.evaluation.verdict if self.evaluation else None

    @property
    def counts_switches_as_failures(self) -> bool:
        """Whether its target is the label with 0 after a quick switch, not the label itself."""
        return self.data.counts_switches_as_failures(self.settings.reward.target)

    @model_validator(mode="before")
    @classmethod
    def _upgrade_format_1(cls, stored: Any) -> Any:
        """Record that a run of format 1 was trained and evaluated without guardrails."""
        if not isinstance(stored, dict) or stored.get("format_version") != 1:
            return stored
        settings = {**stored["settings"], "guardrails": {"max_loss": 1}}
        return {**stored, "format_version": RUN_FORMAT, "settings": settings}


class RunRegistry(Registry[Run]):
    """A Registry that reads whole records, where `Lake.registry` reads only their headers."""

    record_type = Run

    def find_newest_evaluated_run(self) -> Run | None:
        """Return the newest run that has a verdict, or None."""
        return next((run for run in reversed(self.list_runs()) if run.evaluation), None)

    def save_run(self, run: Run) -> None:
        """Replace the run's record atomically. The caller must hold the lake's lock."""
        storage.write_json(self.get_run_path(run.run_id, RUN_FILE), run.model_dump(mode="json"))
