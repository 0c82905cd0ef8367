"""The Java runtime, and how much of the machine or container local Spark may use."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from safro.errors import InputError

SUPPORTED_VERSIONS = (17, 21, 25)  # those that Spark runs on
TASK_MEMORY_MB = 1024  # allowed for each concurrent task's Python worker
_INSTALL_ADVICE = (
    "Install Java 25 (Linux: the openjdk-25-jre-headless or temurin-25-jre package; "
    "macOS: brew install openjdk@25) and put it on PATH, or point JAVA_HOME at it."
)
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}


class JavaRuntime(NamedTuple):
    """What the JVM reports. It applies the container's CPU and memory limits itself."""

    build: str
    cpu_count: int
    memory_mb: int

    @property
    def heap_mb(self) -> int:
        """Half a GB per CPU and at least 3 GB, but no more than a third of the memory."""
        return max(512, min(max(3072, 512 * self.cpu_count), self.memory_mb // 3))

    @property
    def task_slot_count(self) -> int:
        """One per CPU, as far as the memory outside the heap allows."""
        return max(1, min(self.cpu_count, (self.memory_mb - self.heap_mb) // TASK_MEMORY_MB))


def inspect_java() -> JavaRuntime:
    """Return the runtime that Spark will use, or raise InputError if it is absent or too old."""
    home = os.getenv("JAVA_HOME")
    java = str(Path(home, "bin", "java")) if home else "java"
    try:
        # Java 8 rejects -Xlog, and must still print its version.
        command = [java, "-XX:+IgnoreUnrecognizedVMOptions", "-Xlog:gc+init", "-version"]
        result = subprocess.run(command, capture_output=True, text=True)
    except OSError:
        raise InputError(f"Java was not found (tried `{java}`). {_INSTALL_ADVICE}") from None
    version = re.search(r'version "(?:1\.)?(\d+)', result.stderr)
    if not version or int(version[1]) not in SUPPORTED_VERSIONS:
        number = version[1] if version else "of an unknown version"
        raise InputError(f"`{java}` is Java {number}. {_INSTALL_ADVICE}")
    cpus = re.search(r"CPUs: \d+ total, (\d+) available", result.stdout)
    memory = re.search(r"Memory: (\d+)([KMGT])", result.stdout)
    if not cpus or not memory:
        raise InputError(f"`{java}` is not a HotSpot JVM. {_INSTALL_ADVICE}")
    return JavaRuntime(result.stderr, int(cpus[1]), int(int(memory[1]) * _MEGABYTES[memory[2]]))
