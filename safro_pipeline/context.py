"""What every step works with: the lake, its manifest, the resolved settings, the lock and Spark."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from etl.tables.lake import Lake
from etl.tables.lock import acquire_lock
from safro.lake import storage
from safro.lake.manifest import Manifest
from safro.lake.promotion_state import PromotionState
from safro_pipeline.progress import log_step
from safro_pipeline.settings import SettingsDict, merge_settings, resolve_settings
from safro_pipeline.stored_settings import read_stored_settings, store_settings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from etl.tables.snapshot import LakeUpdate
    from etl.tables.transaction import Transaction

logger = logging.getLogger(__name__)


@dataclass
class StepContext:
    """One command's view of a lake. Creating it raises SettingsError for invalid `overrides`.

    The manifest is read again when the lock is taken. The settings follow the manifest.

    Attributes:
        overrides: The settings that the user wrote, in `config` or with `--set`.
        restate: Accept another label definition, and other writers' changes of rows.
        config: The settings file alone. A command that writes stores its safety settings.
        is_trial: Store no setting, and leave the deployment record alone.
        published: The manifest, or None if the lake has none yet.
        promotion_state: The deployment record, as of the last time that `published` was set.
        settings: The defaults, overlaid with the stored settings and then with `overrides`.
    """

    lake: Lake
    overrides: SettingsDict = field(default_factory=dict)
    restate: bool = False
    config: SettingsDict = field(default_factory=dict)
    is_trial: bool = False

    def __post_init__(self) -> None:
        self._transaction: Transaction | None = None
        self._are_settings_stored = False
        self.reload_manifest()

    @property
    def manifest(self) -> Manifest:
        """The manifest. Raises LakeNotFoundError if there is none."""
        return self.published or self.lake.read_manifest()

    @property
    def transaction(self) -> Transaction:
        """The transaction of the enclosing `lock_lake`."""
        assert self._transaction, "The lake is not locked."
        return self._transaction

    def reload_manifest(self) -> None:
        """Read the manifest that is published now."""
        self.use_manifest(self.lake.find_manifest())

    def use_manifest(self, manifest: Manifest | None) -> None:
        """Resolve the settings against `manifest`, which later calls start from."""
        self.published = manifest
        self.promotion_state = (
            self.lake.registry.read_promotion_state() if manifest else PromotionState()
        )
        stored = read_stored_settings(self.lake).values if manifest else {}
        overrides = merge_settings(stored, self.overrides)
        self.settings = resolve_settings(manifest, overrides, self.restate, self.promotion_state)

    def store_settings(self) -> None:
        """Store this command's lasting settings, once, unless it is a trial."""
        if self.published and not (self.is_trial or self._are_settings_stored):
            store_settings(self.lake, self.config, self.overrides)
            self._are_settings_stored = True

    def add_overrides(self, overrides: SettingsDict) -> None:
        """Overlay the user's settings with `overrides`, as an option of a command does."""
        self.overrides = merge_settings(self.overrides, overrides)
        self.use_manifest(self.published)

    @contextmanager
    def lock_lake(
        self, create: bool = False, allow_foreign_files: bool = False
    ) -> Iterator[Transaction]:
        """Hold the lake's lock; see `begin_transaction`."""
        from etl.tables.transaction import begin_transaction

        with begin_transaction(self.lake, create, allow_foreign_files, self.restate) as transaction:
            self._transaction = transaction
            try:
                self.use_manifest(transaction.published)
                yield transaction
                self.store_settings()
            finally:
                self._transaction = None

    def commit_update(self, stage: str, update: LakeUpdate) -> Manifest:
        """Validate and commit `update`, and return the manifest to publish.

        The validation results are stored under the name `stage`.
        """
        from safro_pipeline.steps.validation import require_valid_update

        def validate_update(update: LakeUpdate) -> None:
            with log_step("Validating"):
                require_valid_update(self, stage, update)
            logger.info("Committing ...")

        return self.transaction.commit_update(update, validate_update)

    def publish_manifest(self, manifest: Manifest) -> None:
        """Publish `manifest`, and resolve the settings against it."""
        self._pin_production_weights()
        self.transaction.publish_manifest(manifest)
        self.use_manifest(manifest)
        self.store_settings()

    def open_spark(self, inputs: Sequence[str] = ()) -> SparkSession:
        """Return a session that can reach the lake, `user_features.table` and `inputs`."""
        from pyspark.sql import SparkSession

        from etl.engine.session import start_spark

        if active := SparkSession.getActiveSession():
            return active
        with log_step("Starting Spark"):
            inputs = [*inputs, *filter(None, [self.settings.user_features.table])]
            locations = [self.lake.location, *map(storage.resolve_location, inputs)]
            return start_spark(self.settings.spark, locations)

    def _pin_production_weights(self) -> None:
        """Store production weights that only the manifest implies, before the manifest changes."""
        registry = self.lake.registry
        if self.promotion_state.production and not registry.read_stored_state().production:
            with acquire_lock(self.lake.get_path("models")):
                registry.save_promotion_state(registry.read_promotion_state())
