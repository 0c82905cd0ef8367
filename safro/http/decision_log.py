"""The decision log: JSON Lines files that `safro label` reads.

Building and encoding a record holds the GIL, so a thread would still delay requests. A worker
instead sends batches of decisions down a pipe to a writer process, which exits at the pipe's end.
"""

import asyncio
import logging
import os
import pickle
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

import msgspec

from safro.decision import Decision
from safro.http import metrics

logger = logging.getLogger(__name__)

_PIPE_BYTES = 1 << 20  # Linux's limit for a user: about 100 decisions of 200 candidates
_BATCH_INTERVAL_S = 0.02  # waking the writer for each request costs as much as writing

type _Entry = tuple[Decision, dict[str, Any]]


class DecisionLog:
    """A worker's end of the pipe."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._batch: list[_Entry] = []
        self._start_writer()

    def append_decision(self, decision: Decision, record_arguments: dict[str, Any]) -> None:
        """Queue `decision.record(**record_arguments)`. Call this in the event loop."""
        if not self._batch:
            asyncio.get_running_loop().call_later(_BATCH_INTERVAL_S, self._send_batch)
        self._batch.append((decision, record_arguments))

    def close(self) -> None:
        """Wait until every queued record is written."""
        self._send_batch()
        self._stop_writer()

    def _send_batch(self) -> None:
        """This blocks while the pipe is full, so that a slow disk loses no record."""
        if not self._batch:
            return
        batch, self._batch = self._batch, []
        try:
            if self._writer.poll() is not None:
                logger.error(f"The decision log's writer exited with {self._writer.returncode}.")
                self._stop_writer()
                self._start_writer()
            self._pipe.write(pickle.dumps(batch))
            self._pipe.flush()
        except OSError:
            metrics.LOG_RECORDS.labels("failed").inc(len(batch))

    def _stop_writer(self) -> None:
        with suppress(BrokenPipeError):
            self._pipe.close()
        self._writer.wait()

    def _start_writer(self) -> None:
        self._writer = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._directory],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pipesize=_PIPE_BYTES,
        )
        assert self._writer.stdin and self._writer.stdout
        self._pipe = self._writer.stdin
        with self._writer.stdout as output:
            output.readline()  # until then, a signal would kill the writer


class _HourlyFiles:
    """Appends to `directory`/DAY/HOUR-ID.jsonl: a new file for each writer and UTC hour."""

    def __init__(self, directory: str) -> None:
        self._directory = Path(directory)
        self._file: FileIO | None = None
        self._hour = ""

    def append_line(self, line: bytes) -> None:
        """Hand the whole of `line` to the operating system, or none of it and raise OSError."""
        hour = time.strftime("%Y-%m-%d/%H", time.gmtime())
        if self._file is None or hour != self._hour or not os.path.exists(self._file.name):
            path = self._directory / f"{hour}-{uuid.uuid4().hex}.jsonl"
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


def _receive_decisions() -> Iterator[_Entry]:
    with suppress(EOFError, pickle.UnpicklingError):  # a killed worker may truncate its last batch
        while True:
            yield from pickle.load(sys.stdin.buffer)


def _run_writer(directory: str) -> None:
    # A service manager signals every process at once, while the worker still has requests.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    os.nice(10)  # on a shared core, requests go first
    print("ready", flush=True)
    files, result = _HourlyFiles(directory), "written"
    for decision, arguments in _receive_decisions():
        try:
            files.append_line(msgspec.json.encode(decision.record(**arguments)) + b"\n")
            result = "written"
        except Exception as error:  # exiting would lose the records in the pipe
            cause = error if isinstance(error, OSError) else type(error).__name__  # no query
            if result != "failed":
                logger.error(f"Cannot write the decision log: {cause}")
            result = "failed"
        metrics.LOG_RECORDS.labels(result).inc()


if __name__ == "__main__":
    _run_writer(sys.argv[1])
