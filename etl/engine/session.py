"""Starting Spark with Delta, with the JVM's output kept off the terminal."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

import pyspark
from pyspark.sql import SparkSession

from etl.engine import connectors, jars
from etl.engine.java import JavaRuntime, inspect_java
from etl.engine.progress import watch_tasks
from etl.engine.scratch import create_scratch_directory
from etl.settings import SparkSettings
from safro.digest import digest_values
from safro.errors import DownloadError, SettingsError, TransientError

_JAVA_OPTIONS = (
    # With the JVM's usual thresholds, compiling Spark's code takes longer than running it.
    "-XX:Tier4InvocationThreshold=200000 -XX:Tier4MinInvocationThreshold=25000 "
    "-XX:Tier4CompileThreshold=600000 -XX:Tier4BackEdgeThreshold=400000"
)
_SESSION_CONF = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",  # not the default, INT96
    "spark.databricks.delta.snapshotPartitions": "1",  # the default is 50 tasks per table read
}
_CONF = _SESSION_CONF | {
    "spark.app.name": "safro",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "OFF",  # Spark's errors quote rows, and rows hold queries
    "spark.executor.syncLogLevel.enabled": "true",
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}
_CONNECT_RETRY_COUNT = 4  # some seconds, where the client's default is 10 minutes


def start_spark(settings: SparkSettings, locations: list[str]) -> SparkSession:
    """Return the active session, or a new one that can read and write `locations`."""
    if active := SparkSession.getActiveSession():
        return active
    if settings.master and settings.master.startswith("sc://"):
        return _connect_to_server(settings.master, settings)
    conf = _CONF | connectors.create_spark_conf(locations)
    if settings.log_file:
        conf["spark.log.level"] = "WARN"
    if "PYSPARK_GATEWAY_PORT" in os.environ:  # spark-submit chose the master and the JARs
        return _create_session(conf, settings)[0]

    java, jar_cache = inspect_java(), jars.JarCache(connectors.list_packages(locations))
    jar_files = jars.list_user_jars(settings.jars) if settings.jars else jar_cache.list_jars()
    conf["spark.master"] = settings.master or f"local[{java.task_slot_count}]"
    is_local = re.fullmatch(r"local(\[.*\])?", conf["spark.master"]) is not None
    if not settings.master:
        conf["spark.default.parallelism"] = str(java.task_slot_count)
    if is_local:
        conf |= _create_local_conf(java)
    if not jar_files:
        conf |= jar_cache.get_download_conf()
    elif is_local:
        conf["spark.driver.extraClassPath"] = os.pathsep.join(jar_files)
    else:
        conf["spark.jars"] = ",".join(jar_files)
    name = digest_values(java.build, jar_files, pyspark.__file__)
    archive = jars.get_cache_directory() / "class_archives" / f"{name}.jsa"
    if settings.class_archive and is_local and jar_files:
        conf["spark.driver.defaultJavaOptions"] = _get_archive_options(archive)
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)

    with nullcontext() if jar_files else jar_cache.lock_download():
        spark, output = _create_session(conf, settings)
    if "checksum verification failed" in output.lower():  # the JVM ignores it, and would keep it
        with suppress(OSError):
            archive.unlink()
    if not jar_files:
        jar_cache.mark_complete()
    return spark


def _create_session(conf: dict[str, str], settings: SparkSettings) -> tuple[SparkSession, str]:
    """Return the session, and what the JVM printed while it started."""
    builder = SparkSession.builder.config(map={**conf, **settings.conf})
    with _open_log(settings.log_file) as log:
        offset = log.seek(0, os.SEEK_END)

        def read_output() -> str:  # pread leaves the file offset, which the JVM shares
            return os.pread(log.fileno(), 1 << 20, offset).decode(errors="replace")

        try:
            with _redirect_output(log):
                spark = builder.getOrCreate()
        except Exception as error:
            raise _convert_startup_error(f"{read_output()}\n{error}") from None
        watch_tasks(spark)
        return spark, read_output()


def _connect_to_server(url: str, settings: SparkSettings) -> SparkSession:
    """Return a Spark Connect session. The server's own start chose its JARs and extensions."""
    from pyspark.errors import PySparkException, PySparkValueError
    from pyspark.sql.connect.client.retries import DefaultPolicy

    server = url.partition("/;")[0]  # the parameters may hold a token
    try:
        spark = SparkSession.builder.remote(url).getOrCreate()
    except PySparkValueError, ValueError:
        raise SettingsError("spark.master must have the form sc://HOST:PORT/;KEY=VALUE.") from None
    spark.client.set_retry_policies([DefaultPolicy(max_retries=_CONNECT_RETRY_COUNT)])
    try:
        _ = spark.version
    except PySparkException as error:
        raise TransientError(
            f"The Spark Connect server at {server} did not answer: {type(error).__name__}."
        ) from None
    spark.client.set_retry_policies([DefaultPolicy()])
    for name, value in (_SESSION_CONF | settings.conf).items():
        spark.conf.set(name, str(value))
    watch_tasks(spark)
    return spark


def _get_archive_options(archive: Path) -> str:
    """Return the options with which the JVM maintains an archive of its loaded classes.

    It writes the archive as it exits, if there is none. Without the checksum test, it would map a
    damaged archive and crash.
    """
    with suppress(OSError):  # the JVM also runs with a read-only cache
        archive.parent.mkdir(parents=True, exist_ok=True)
    return f'-XX:+AutoCreateSharedArchive -XX:+VerifySharedSpaces -XX:SharedArchiveFile="{archive}"'


def _create_local_conf(java: JavaRuntime) -> dict[str, str]:
    return {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.local.dir": create_scratch_directory(),
        "spark.driver.memory": f"{java.heap_mb}m",
        "spark.driver.extraJavaOptions": _JAVA_OPTIONS,
        "spark.python.daemon.module": "etl.engine.worker_daemon",
        "spark.shuffle.compress": "false",  # there is no network to spare
        "spark.sql.shuffle.partitions": str(4 * java.task_slot_count),
    }


def _open_log(path: str | None) -> IO[bytes]:
    """Return `path` opened to append, private to the user, or else an unnamed temporary file."""
    if path is None:
        return tempfile.TemporaryFile()
    try:
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        return os.fdopen(os.open(os.path.expanduser(path), flags, 0o600), "a+b")
    except OSError as error:
        raise SettingsError(f"Cannot write spark.log_file={path}: {error.strerror}.") from None


@contextmanager
def _redirect_output(file: IO[bytes]) -> Iterator[None]:
    """Redirect file descriptors 1 and 2 to `file`.

    A JVM launched in this context inherits them, and writes to `file` until it exits.
    """
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in originals:
            os.dup2(file.fileno(), descriptor)
        yield
    finally:
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)


def _convert_startup_error(output: str) -> Exception:
    if re.search("unresolved dependency|download failed", output):
        return DownloadError(f"Spark could not download its JARs from Maven. {jars.OFFLINE_ADVICE}")
    causes = re.findall(r"^.*(?:Exception|Error)\b.*$", output, flags=re.MULTILINE)
    cause = causes[0].strip() if causes else output.strip()[-300:]
    if re.search("All masters are unresponsive|Connection refused|insufficient memory", output):
        return TransientError(f"Spark could not start: {cause}")
    return SettingsError(f"Spark could not start; check the [spark] settings: {cause}")
