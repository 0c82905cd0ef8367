"""The decision log: JSON Lines files that `safro label` reads."""

import logging
import os
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import lru_cache
from io import FileIO
from pathlib import Path

import msgspec

from safro.decision import Decision, ItemId

logger = logging.getLogger(__name__)


class DecisionLog:
    """Appends to `directory`/DAY/HOUR-ID.jsonl: a new file for each worker and UTC hour."""

    def __init__(self, directory: str) -> None:
        self._directory = Path(directory)
        self._file: FileIO | None = None
        self._hour = 0  # since the epoch
        self._is_failing = False

    def append_decision(
        self,
        decision: Decision,
        ts: datetime,
        item_ids: Sequence[ItemId],
        search_id: str,
        shown: int,
    ) -> str:
        """Write `decision.record` of these arguments, and return the outcome's metric label."""
        if decision.user_id is None:
            return "no_user"
        try:
            record = decision.describe_request(ts, search_id)
            columns = decision.describe_results(item_ids, shown, {})
            row_type = _get_row_type(tuple(columns))
            record["results"] = list(map(row_type, *columns.values(), strict=True))
            self._append_line(msgspec.json.encode(record) + b"\n")
        except (OSError, RecursionError) as error:
            if not self._is_failing:
                logger.error(f"Cannot write the decision log: {error}")
            self._is_failing = True
            return "failed"
        self._is_failing = False
        return "written"

    def _append_line(self, line: bytes) -> None:
        """Hand the whole of `line` to the operating system, or none of it and raise OSError."""
        hour = int(time.time()) // 3600
        if self._file is None or hour != self._hour or not os.path.exists(self._file.name):
            prefix = time.strftime("%Y-%m-%d/%H", time.gmtime(hour * 3600))
            path = self._directory / f"{prefix}-{uuid.uuid4().hex}.jsonl"
            path.parent.mkdir(parents=True, exist_ok=True)
            if self._file is not None:
                self._file.close()
                self._file = None
            self._file, self._hour = FileIO(path, "a", opener=_open_private), hour
        written = self._file.write(line)
        if written < len(line):
            self._file.truncate(self._file.tell() - written)
            raise OSError(f"Only {written} of {len(line)} bytes fit in {self._file.name}.")


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o640)  # queries are personal data


@lru_cache(maxsize=64)
def _get_row_type(keys: tuple[str, ...]) -> Callable[..., object]:
    """Return a constructor of JSON objects with `keys`. A Struct costs a fifth of a dict."""
    names = {f"field_{index}": key for index, key in enumerate(keys)}
    try:
        return msgspec.defstruct("Row", list(names), rename=names, gc=False)
    except ValueError:  # a key that JSON must escape
        return lambda *values: dict(zip(keys, values, strict=True))
