"""A lake's location, and the exclusive right to publish to it."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from etl.tables import guard
from etl.tables.lock import Lock, acquire_lock
from safro.lake import layout, storage
from safro.lake.manifest import Manifest
from safro.lake.registry import Registry

logger = logging.getLogger(__name__)


class Lake:
    """Holds no state but its location: each read returns what is published at that moment."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = storage.resolve_location(location)
        self.registry = Registry(self.location)

    def get_path(self, *names: str) -> str:
        """Return the location of a table or file in the lake."""
        return storage.join_path(self.location, *names)

    def find_manifest(self) -> Manifest | None:
        """Return the published manifest, or None if nothing was ever published.

        Raises LakeStateError if the manifest is missing from a lake that had one.
        """
        manifest = Manifest.find(self.location)
        if manifest is None:
            guard.check_no_history(self.location)
        return manifest

    def read_manifest(self) -> Manifest:
        """Return the published manifest, or raise LakeNotFoundError."""
        return self.find_manifest() or Manifest.read(self.location)

    def check_inputs(self, inputs: Iterable[str]) -> None:
        """Raise LakeStateError if an input is inside one of the lake's table directories."""
        guard.check_inputs(self.location, inputs)

    @contextmanager
    def open_writer(
        self, create: bool = False, allow_foreign_files: bool = False
    ) -> Iterator[LakeWriter]:
        """Hold the lake's lock, which is not reentrant, and finish an interrupted `forget`.

        Args:
            create: Accept a location where nothing was published yet.
            allow_foreign_files: Accept other files under the name of a table that the lake does
                not have. For commands that create no such table and must never be blocked.
        """
        # Checked before locking too, so that a refused location does not gain a lock file.
        manifest = self.find_manifest() if create else self.read_manifest()
        if manifest is None:
            guard.check_no_foreign_files(self.location, manifest)
        with acquire_lock(self.location) as lock:
            manifest, writer = self.find_manifest(), LakeWriter(self, lock)
            if not allow_foreign_files:
                guard.check_no_foreign_files(self.location, manifest)
            if manifest is None:
                storage.write_bytes(self.get_path(layout.FIRST_RUN_MARKER), b"")
            else:
                storage.delete_path(self.get_path(layout.FIRST_RUN_MARKER))
            storage.delete_path(self.get_path(layout.STAGING_DIRECTORY))  # of a killed run
            if manifest and manifest.forget_pending:
                logger.info("Finishing an interrupted `safro forget` ...")
                writer.finish_forget()
            yield writer


class LakeWriter:
    """Proof that this process holds the lake's lock."""

    def __init__(self, lake: Lake, lock: Lock) -> None:
        self.lake = lake
        self._lock = lock

    def confirm_lock(self) -> None:
        """Raise LockError if the lock was lost. Call it before a write that readers will see."""
        self._lock.confirm_ownership()

    def publish(self, manifest: Manifest) -> None:
        """Replace the manifest atomically, which makes its table versions visible."""
        self.confirm_lock()
        # The backup is written first: an older one could bring forgotten users back.
        backup = self.lake.get_path(layout.MANIFEST_BACKUP_FILE)
        storage.write_bytes(backup, manifest.model_dump_json().encode())
        manifest.write(self.lake.location)
        storage.delete_path(self.lake.get_path(layout.FIRST_RUN_MARKER))

    def finish_forget(self) -> None:
        """Delete the old table versions that `forget` did not spare, and clear its flag."""
        from etl.tables.cleanup import delete_unreferenced_files

        manifest = self.lake.read_manifest()
        self.confirm_lock()
        kept_versions = {"examples": manifest.forget_kept_examples}
        delete_unreferenced_files(self.lake.location, manifest, kept_versions)
        self.publish(manifest.with_changes(forget_pending=False, forget_kept_examples=()))
