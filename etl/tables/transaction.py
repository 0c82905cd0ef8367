"""The only way to change a lake's tables: stage, validate, commit, publish and expire."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime

from deltalake import DeltaTable

from etl.schemas import ALL_TABLES, EXAMPLES, Table
from etl.tables import cleanup, guard
from etl.tables.commits import commit_change, create_table
from etl.tables.data_files import DataFileWriter
from etl.tables.lake import Lake
from etl.tables.lock import Lock, acquire_lock
from etl.tables.other_writers import TableHead, create_foreign_change_error, inspect_head
from etl.tables.ownership import identify_table
from etl.tables.snapshot import LakeSnapshot, LakeUpdate, TableChange, exclude_files
from safro.errors import TransientError
from safro.lake import layout, storage
from safro.lake.delta_files import list_table_files, open_delta_table
from safro.lake.manifest import Manifest

logger = logging.getLogger(__name__)


@contextmanager
def begin_transaction(
    lake: Lake,
    create: bool = False,
    allow_foreign_files: bool = False,
    accept_changes: bool = False,
) -> Iterator[Transaction]:
    """Hold the lake's lock, which is not reentrant, and repair what an interrupted run left.

    If the block raises, the files that it staged and did not commit are deleted.

    Args:
        lake: The lake to change.
        create: Accept a location where nothing was published yet.
        allow_foreign_files: Accept other files under the name of a table that the lake does not
            have. For commands that create no such table.
        accept_changes: Accept other writers' changes of rows. The caller must relabel every day
            before it publishes.
    """
    # Checked before locking too, so that a refused location does not gain a lock file.
    if (lake.find_manifest() if create else lake.read_manifest()) is None:
        guard.check_no_foreign_files(lake.location, None)
    with acquire_lock(lake.location) as lock:
        transaction = Transaction(lake, lock)
        if not storage.is_remote(lake.location):
            guard.check_hard_links(lake.location)
        if not allow_foreign_files:
            guard.check_no_foreign_files(lake.location, transaction.published)
        if transaction.published is None:
            storage.write_bytes(lake.get_path(layout.FIRST_RUN_MARKER), b"")
        else:
            storage.delete_path(lake.get_path(layout.FIRST_RUN_MARKER))
        storage.delete_path(lake.get_path(layout.STAGING_DIRECTORY))  # of a killed run
        if transaction.manifest.forget_pending:
            logger.info("Finishing an interrupted `safro forget` ...")
            transaction.finish_forget()
        transaction.reconcile_tables(accept_changes)
        try:
            yield transaction
        except BaseException:
            transaction.file_writer.delete_staged_files()
            raise
        finally:
            storage.delete_path(lake.get_path(layout.STAGING_DIRECTORY))


class Transaction:
    """Proof that this process holds the lake's lock. It may commit and publish several times.

    Attributes:
        published: The manifest, or None before the first one.
        snapshot: The tables that it names.
        file_writer: Stages the files of the next commit. Tasks get a copy.
    """

    def __init__(self, lake: Lake, lock: Lock) -> None:
        self.lake, self._lock = lake, lock
        self.file_writer = DataFileWriter(lake.location)
        self._set_manifest(lake.find_manifest())

    @property
    def manifest(self) -> Manifest:
        """The manifest that the next update starts from."""
        return self.published or Manifest()

    def confirm_lock(self) -> None:
        """Raise LockError if the lock was lost. Call it before a write that readers will see."""
        self._lock.confirm_ownership()

    def commit_update(self, update: LakeUpdate, validate: Callable[[LakeUpdate], None]) -> Manifest:
        """Validate `update`, commit it to each table, and return the manifest to publish."""
        validate(update)
        self.confirm_lock()
        changes = [
            change
            for change in (*update.changes, *update.removals)
            if change.added or change.removed or change.table not in self.snapshot
        ]
        heads = [self._open_head(change) for change in changes]
        self.file_writer = DataFileWriter(self.lake.location)  # a commit may name the old one's
        versions = dict(self.manifest.tables)
        for change, head in zip(changes, heads, strict=True):
            name, location = change.table.name, self.lake.get_path(change.table.name)
            if head is None:
                versions[name] = create_table(location, change.table, change.added)
                continue
            if name not in versions:  # a crashed run created it
                change = replace(change, removed=list_table_files(location, head))
            versions[name] = commit_change(location, head, change)
        return update.manifest.with_changes(tables=dict(sorted(versions.items())))

    def publish_manifest(self, manifest: Manifest) -> None:
        """Replace the manifest atomically, which makes its table versions visible."""
        self.confirm_lock()
        # The backup is written first: an older one could bring forgotten users back.
        backup = self.lake.get_path(layout.MANIFEST_BACKUP_FILE)
        storage.write_bytes(backup, manifest.model_dump_json().encode())
        manifest.write(self.lake.location)
        storage.delete_path(self.lake.get_path(layout.FIRST_RUN_MARKER))
        self._set_manifest(manifest)

    def expire_versions(
        self, kept_versions: Mapping[str, Collection[int]], cutoff: datetime
    ) -> cleanup.DeletionTotals:
        """Delete the files of old versions; see `delete_unreferenced_files`."""
        self.confirm_lock()
        lake = self.lake.location
        return cleanup.delete_unreferenced_files(lake, self.manifest, kept_versions, cutoff)

    def finish_forget(self) -> None:
        """Delete old table versions and outputs that quote queries, and clear `forget_pending`."""
        for name in (layout.INSIGHTS_FILE, layout.REPORT_FILE):
            storage.delete_path(self.lake.get_path(name))
        kept = {EXAMPLES.name: self.manifest.forget_kept_examples}
        self.expire_versions(kept, datetime.now(UTC))
        for name, version in self.manifest.tables.items():
            cleanup.delete_foreign_commits(self.lake.get_path(name), version, kept.get(name, ()))
        self.publish_manifest(
            self.manifest.with_changes(forget_pending=False, forget_kept_examples=())
        )

    def reconcile_tables(self, accept_changes: bool = False) -> None:
        """Bring the manifest to each table's newest version; see `etl.tables.other_writers`."""
        tables = [table for table in ALL_TABLES if table in self.snapshot]
        heads = {table.name: self._inspect_head(table, accept_changes) for table in tables}
        versions = {}
        for name, (head, change, _) in sorted(heads.items()):
            self.confirm_lock()
            location = self.lake.get_path(name)
            versions[name] = commit_change(location, head, change) if change else head.version()
        manifest = self.manifest.with_changes(tables=versions)
        if accepted := [name for name, head in heads.items() if head.foreign_change]:
            logger.info(f"Accepting another writer's changes of: {', '.join(accepted)}.")
            # Not published yet: until the labels follow them, a crash must refuse them again.
            self._set_manifest(manifest.with_changes(example_days={}, examples_source=None))
        elif manifest != self.manifest:
            self.publish_manifest(manifest)

    def _inspect_head(self, table: Table, accept_changes: bool = False) -> TableHead:
        head = inspect_head(self.lake.get_path(table.name), table, self.manifest.tables[table.name])
        if head.foreign_change and not accept_changes:
            raise create_foreign_change_error(table, head.foreign_change)
        return head

    def _open_head(self, change: TableChange) -> DeltaTable | None:
        """Return the version on which to commit `change`, or None if there is no table yet."""
        location = self.lake.get_path(change.table.name)
        if change.table not in self.snapshot:
            return open_delta_table(location) if identify_table(location) else None
        head = self._inspect_head(change.table).table
        if exclude_files(change.removed, list_table_files(location, head)):
            raise TransientError(
                f"Another writer compacted the table `{change.table.name}` during this command. "
                "Nothing was published; run again."
            )
        return head

    def _set_manifest(self, manifest: Manifest | None) -> None:
        self.published = manifest
        self.snapshot = LakeSnapshot(self.lake.location, self.manifest.tables)
