"""The lock of a lake on an object store: a lease, renewed by conditional writes.

A waiter takes over a lease that it has seen unchanged for `EXPIRY_S`, so no clocks are compared.
The lease's content is its owner's id and a write counter.
"""

import itertools
import threading
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from safro.errors import LockError, TransientError
from safro.lake import storage
from safro.lake.object_store import open_object_store

RENEWAL_S = 5
EXPIRY_S = 45
_RELEASED = b"free"


class Lease:
    def __init__(self, lake: str) -> None:
        self._lake = lake
        self._location = storage.join_path(lake, ".lock")
        self._owner_id = uuid.uuid4().hex.encode()
        self._write_counter = itertools.count()
        self._version: Any = None  # of the last write that this process knows to be its own
        self._mutex = threading.Lock()
        self._released = threading.Event()

    def try_acquire(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        last_version, changed_at = None, time.monotonic()
        while True:
            version, content = self._read_lease()
            if version != last_version:
                last_version, changed_at = version, time.monotonic()
            is_available = content == _RELEASED or time.monotonic() - changed_at > EXPIRY_S
            if is_available and self._write_lease(version):
                threading.Thread(target=self._renew_lease, daemon=True).start()
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(1)

    def confirm_ownership(self) -> None:
        with self._mutex:
            if not self._write_lease(self._version):
                raise LockError(
                    f"The lease on {self._lake} expired and another run took over. "
                    "Nothing was published."
                )

    def release(self) -> None:
        # A lease that is not released only delays the next run by EXPIRY_S.
        with self._mutex, suppress(BaseError, TransientError):
            self._released.set()
            self._write_lease(self._version, _RELEASED)

    def _renew_lease(self) -> None:
        while not self._released.wait(RENEWAL_S):
            with self._mutex, suppress(BaseError, TransientError):  # `confirm` reports a loss
                if not self._released.is_set():
                    self._write_lease(self._version)

    def _write_lease(self, expected_version: Any, content: bytes | None = None) -> bool:
        """Compare and swap. Return False if another process wrote after `expected_version`."""
        content = content or b"%b %d" % (self._owner_id, next(self._write_counter))
        while True:
            store, key = open_object_store(self._location)  # credentials change in a long run
            try:
                result = store.put(key, content, mode=expected_version)
            except AlreadyExistsError, PreconditionError:
                # A write whose response was lost makes the next attempt fail its precondition.
                expected_version, actual = self._read_lease()
                if actual == content:
                    self._version = expected_version
                    return True
                if not actual.startswith(self._owner_id):
                    return False
            else:
                self._version = _get_version(result)
                return True

    def _read_lease(self) -> tuple[Any, bytes]:
        """Return the `mode` that overwrites the current lease, and the lease's content."""
        store, key = open_object_store(self._location)
        try:
            lease = store.get(key)
        except FileNotFoundError:
            return "create", _RELEASED
        return _get_version(lease.meta), bytes(lease.bytes())


def _get_version(metadata: Mapping[str, Any]) -> dict[str, str]:
    return {name: metadata[name] for name in ("e_tag", "version") if metadata[name]}
