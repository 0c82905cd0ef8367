"""Starting Spark with Delta, with the JVM's output kept off the terminal."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from pyspark.sql import SparkSession

from etl.engine import jars
from etl.engine.class_archive import ClassArchive
from etl.engine.java import JavaRuntime, inspect_java
from etl.engine.progress import watch_tasks
from etl.engine.scratch import create_scratch_directory
from etl.settings import SparkSettings
from safro.errors import DownloadError, SettingsError, TransientError
from safro.lake import s3, storage

_JAVA_OPTIONS = (
    # With the JVM's usual thresholds, compiling Spark's code takes longer than running it.
    "-XX:Tier4InvocationThreshold=200000 -XX:Tier4MinInvocationThreshold=25000 "
    "-XX:Tier4CompileThreshold=600000 -XX:Tier4BackEdgeThreshold=400000"
)
_CONF = {
    "spark.app.name": "safro",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "OFF",  # Spark's errors quote rows, and rows hold queries
    "spark.executor.syncLogLevel.enabled": "true",
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",  # not the default, INT96
    "spark.databricks.delta.snapshotPartitions": "1",  # the default is 50 tasks per table read
}


def start_spark(settings: SparkSettings, locations: list[str]) -> SparkSession:
    """Return the active session, or a new one that can read and write `locations`."""
    if active := SparkSession.getActiveSession():
        return active
    uses_s3 = any(map(storage.is_remote, locations))
    conf = _CONF | (_create_s3_conf() if uses_s3 else {})
    if settings.log_file:
        conf["spark.log.level"] = "WARN"
    if "PYSPARK_GATEWAY_PORT" in os.environ:  # spark-submit chose the master and the JARs
        return _create_session(conf, settings)[0]

    java, jar_cache = inspect_java(), jars.JarCache(uses_s3)
    jar_files = jars.list_user_jars(settings.jars) if settings.jars else jar_cache.list_jars()
    conf["spark.master"] = settings.master or f"local[{java.task_slot_count}]"
    is_local = re.fullmatch(r"local(\[.*\])?", conf["spark.master"]) is not None
    if is_local:
        conf |= _create_local_conf(java)
    if not jar_files:
        conf |= jar_cache.get_download_conf()
    elif is_local:
        conf["spark.driver.extraClassPath"] = os.pathsep.join(jar_files)
    else:
        conf["spark.jars"] = ",".join(jar_files)
    # The archive is valid only for the class path that it was built with.
    uses_archive = (
        settings.class_archive and is_local and "spark.driver.extraClassPath" not in settings.conf
    )
    if uses_archive and jar_files:
        options = ClassArchive(java, jar_files).get_java_options()
        conf["spark.driver.defaultJavaOptions"] = " ".join(options)
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)

    spark, startup_output = _create_session(conf, settings)
    if not jar_files:
        jar_cache.mark_complete()
    if uses_archive and (jar_files := jar_files or jar_cache.list_jars()):
        ClassArchive(java, jar_files).schedule_build(startup_output)
    return spark


def to_spark_path(location: str) -> str:
    """Return the Hadoop URI of a resolved location."""
    return f"s3a{location[2:]}" if storage.is_remote(location) else f"file:{location}"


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
        watch_tasks(spark.sparkContext)
        return spark, read_output()


def _create_local_conf(java: JavaRuntime) -> dict[str, str]:
    return {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.local.dir": create_scratch_directory(),
        "spark.driver.memory": f"{java.heap_mb}m",
        "spark.driver.extraJavaOptions": _JAVA_OPTIONS,
        "spark.python.daemon.module": "etl.engine.worker_daemon",
        "spark.sql.shuffle.partitions": str(4 * java.task_slot_count),
    }


def _create_s3_conf() -> dict[str, str]:
    """S3A's own credential chain skips profiles and web identity, so the SDK's replaces it.

    That resolves the same identity as botocore, and keeps the secret out of Spark's properties.
    """
    identity = s3.resolve_identity()
    conf = {
        "spark.hadoop.fs.s3a.aws.credentials.provider": (
            "software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider"
        ),
        "spark.hadoop.fs.s3a.endpoint.region": identity.region,
    }
    if identity.endpoint:
        conf["spark.hadoop.fs.s3a.endpoint"] = identity.endpoint
        conf["spark.hadoop.fs.s3a.path.style.access"] = "true"
    return conf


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
