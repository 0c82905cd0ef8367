"""The JARs that Spark needs beyond its own: downloaded once by Spark, or supplied by the user."""

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from safro.errors import SettingsError

DELTA_PACKAGE = "io.delta:delta-spark_4.3_2.13:4.5.0"
OFFLINE_ADVICE = (
    f"SaFRO needs {DELTA_PACKAGE} (and Hadoop's connector for an object store). Either name a "
    'mirror in spark.conf."spark.jars.repositories", or set spark.jars to a directory that holds '
    "the JARs, such as a copy of ~/.cache/safro/ivy/*/jars from a machine that has run SaFRO."
)
_DELTA_CLASS = "io/delta/sql/DeltaSparkSessionExtension.class"
_SHIPPED_WITH_SPARK = (
    "org.apache.hadoop:hadoop-client-api",
    "org.apache.hadoop:hadoop-client-runtime",
    "org.apache.parquet:parquet-hadoop",
    "org.apache.logging.log4j:*",
    "com.fasterxml.jackson.core:*",
    "org.apache.httpcomponents:*",
    "commons-codec:*",
    "commons-logging:*",
    "org.slf4j:*",
    "org.roaringbitmap:*",
)


def get_cache_directory() -> Path:
    """Return the directory of SaFRO's per-user caches."""
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "safro"


class JarCache:
    """The Ivy cache of Delta's JARs, and of `connector_packages`."""

    def __init__(self, connector_packages: Sequence[str] = ()) -> None:
        self._packages = [DELTA_PACKAGE, *connector_packages]
        name = "+".join(package.split(":", 1)[1].replace(":", "-") for package in self._packages)
        self._directory = get_cache_directory() / "ivy" / name
        self._complete_marker = self._directory / "fetched"

    def list_jars(self) -> list[str]:
        """Return the paths of the JARs; [] until a download has completed."""
        files = (self._directory / "jars").glob("*.jar") if self._complete_marker.exists() else ()
        return sorted(map(str, files))

    def get_download_conf(self) -> dict[str, str]:
        """Return the Spark properties with which a starting session fills the cache."""
        return {
            "spark.jars.packages": ",".join(self._packages),
            "spark.jars.excludes": ",".join(_SHIPPED_WITH_SPARK),
            "spark.jars.ivy": str(self._directory),
        }

    def lock_download(self) -> FileLock:
        """Return the lock that a downloading session holds. Ivy does not lock its own cache."""
        return FileLock(self._directory / "download.lock")

    def mark_complete(self) -> None:
        """Record the download, so that later sessions need no network."""
        if (self._directory / "jars").exists():  # not if spark.conf named another Ivy directory
            self._complete_marker.touch()


def list_user_jars(locations: tuple[str, ...]) -> list[str]:
    """Return the JARs that `spark.jars` names, or raise SettingsError if Delta's is missing."""
    files: list[Path] = []
    for location in locations:
        path = Path(location).expanduser().resolve()
        if not (matches := [path] if path.is_file() else sorted(path.glob("*.jar"))):
            raise SettingsError(f"spark.jars: there is no JAR at {location}.")
        files += matches
    if not any(map(_contains_delta, files)):
        raise SettingsError(f"spark.jars does not include Delta's JARs. {OFFLINE_ADVICE}")
    return list(map(str, files))


def _contains_delta(jar: Path) -> bool:
    try:
        return zipfile.Path(jar, _DELTA_CLASS).exists()
    except zipfile.BadZipFile:
        raise SettingsError(f"spark.jars: {jar} is not a JAR.") from None
