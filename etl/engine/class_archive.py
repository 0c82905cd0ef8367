"""A JVM class data sharing archive, which saves loading Spark's classes at every start.

A command that finds none starts `python -m etl.engine.archive_builder` as it exits.
"""

import atexit
import hashlib
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyspark

from etl.engine.jars import get_cache_directory
from etl.engine.java import JavaRuntime

RETRY_INTERVAL_S = 3600  # between attempts to build the same archive
# The JVM also logs harmless "errors" about an intact archive, which must not match.
_DAMAGE_MESSAGE = re.compile(
    r"checksum verification failed|has been truncated|magic number|read (the|generic CDS) file",
    re.IGNORECASE,
)


class ClassArchive:
    """The archive for one Java build and class path. A change to either gives another file."""

    def __init__(self, java: JavaRuntime, jars: Sequence[str]) -> None:
        self._jars = jars
        class_path = [*map(Path, jars), *sorted(Path(pyspark.__path__[0], "jars").glob("*.jar"))]
        versions = [(str(jar), jar.stat().st_size, jar.stat().st_mtime_ns) for jar in class_path]
        digest = hashlib.sha256(repr((java.build, versions)).encode()).hexdigest()
        self.path = get_cache_directory() / "class_archives" / f"{digest[:16]}.jsa"

    def get_java_options(self) -> list[str]:
        """Return the JVM options that use the archive; [] if it does not exist."""
        if not self.path.exists():
            return []
        # Without the checksum test, the JVM would map a damaged archive and crash.
        return [f'-XX:SharedArchiveFile="{self.path}"', "-XX:+VerifySharedSpaces"]

    def schedule_build(self, startup_output: str) -> None:
        """Build the archive after this process exits, if it is absent or damaged."""
        if _DAMAGE_MESSAGE.search(startup_output):
            with suppress(OSError):
                self.path.unlink()
        atexit.register(self._start_builder)

    def _start_builder(self) -> None:
        attempt_marker = self.path.with_suffix(".attempt")
        try:
            attempted_at = attempt_marker.stat().st_mtime if attempt_marker.exists() else 0
            if self.path.exists() or time.time() - attempted_at < RETRY_INTERVAL_S:
                return
            self.path.parent.mkdir(parents=True, exist_ok=True)
            attempt_marker.touch()
        except OSError:
            return  # the cache is read-only or full
        subprocess.Popen(
            # -P: a directory named `etl` in the working directory must not be imported.
            [sys.executable, "-P", "-m", "etl.engine.archive_builder", self.path, *self._jars],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,  # not a new session, in which Linux would ignore its niceness
        )
