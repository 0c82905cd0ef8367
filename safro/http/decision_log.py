"""The decision log: JSON Lines files that `safro label` reads."""

import os
import time
import uuid
from pathlib import Path
from typing import Any, BinaryIO

import msgspec


class DecisionLog:
    """Appends to `directory`/DAY/HOUR-ID.jsonl: a new file for each worker and UTC hour."""

    def __init__(self, directory: str) -> None:
        self._directory = Path(directory)
        self._file: BinaryIO | None = None
        self._hour = ""

    def append_record(self, record: dict[str, Any]) -> None:
        """Hand one whole line to the operating system, or raise OSError."""
        line = msgspec.json.encode(record) + b"\n"
        hour = time.strftime("%Y-%m-%d/%H", time.gmtime())
        if self._file is None or hour != self._hour:
            self.close()
            path = self._directory / f"{hour}-{uuid.uuid4().hex}.jsonl"
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file, self._hour = open(path, "ab", buffering=0, opener=_open_private), hour  # noqa: SIM115
        written = self._file.write(line)
        if written < len(line):
            self._file.truncate(self._file.tell() - written)
            raise OSError(f"Only {written} of {len(line)} bytes fit in {self._file.name}.")

    def close(self) -> None:
        """Close the current file."""
        if self._file is not None:
            self._file.close()
            self._file = None


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o640)  # queries are personal data
