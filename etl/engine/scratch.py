"""A private directory for local Spark's shuffle files, which hold queries."""

import atexit
import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_PREFIX = "safro-spark-"


def create_scratch_directory() -> str:
    """Return a new directory that only this user can read, deleted when the process exits.

    The process locks it, so a later call deletes an unlocked one, which a killed process left.
    """
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # in use, another user's, or just deleted
            _delete_if_abandoned(path)
    directory = tempfile.mkdtemp(prefix=_PREFIX)
    fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_EX)  # open until the process exits
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def _delete_if_abandoned(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        # An empty directory may be one that its process is about to lock.
        if os.fstat(descriptor).st_uid == os.getuid() and os.listdir(descriptor):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)
    finally:
        os.close(descriptor)
