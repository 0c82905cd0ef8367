"""One writer per lake. The lock is released when its process ends, even by a crash."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from safro.errors import InputError, LockError
from safro.lake import storage

logger = logging.getLogger(__name__)

LOCK_TIMEOUT_S = 3600


class Lock(Protocol):
    def try_acquire(self, timeout_s: float) -> bool: ...

    def confirm_ownership(self) -> None:
        """Raise LockError unless this process still has the lock."""

    def release(self) -> None: ...


@contextmanager
def acquire_lock(lake: str) -> Iterator[Lock]:
    """Lock the location `lake`, or raise LockError after waiting LOCK_TIMEOUT_S."""
    lock: Lock
    if storage.is_remote(lake):
        from etl.tables.lease import Lease

        lock = Lease(lake)
    else:
        lock = _KernelLock(lake)
    if not lock.try_acquire(0):
        logger.info(f"Another run is writing to {lake}. Waiting for it ...")
        if not lock.try_acquire(LOCK_TIMEOUT_S):
            raise LockError(f"Timed out after {LOCK_TIMEOUT_S} s waiting for the lock of {lake}.")
    try:
        yield lock
    finally:
        lock.release()


class _KernelLock:
    def __init__(self, lake: str) -> None:
        from filelock import FileLock

        if Path(lake).is_file():
            raise InputError(f"--lake must be a directory, and {lake} is a file.")
        self._file = FileLock(Path(lake, ".lock"), thread_local=False)

    def try_acquire(self, timeout_s: float) -> bool:
        try:
            self._file.acquire(timeout=timeout_s)
        except TimeoutError:
            return False
        return True

    def confirm_ownership(self) -> None:
        """A kernel lock cannot be lost while the process runs."""

    def release(self) -> None:
        self._file.release()
