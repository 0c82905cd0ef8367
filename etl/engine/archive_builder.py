"""Build a class archive: `python -m etl.engine.archive_builder ARCHIVE JAR...`."""

import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

MAX_ARCHIVE_COUNT = 3
DUMP_TIMEOUT_S = 1800


def build_archive(archive: Path, jars: list[str]) -> None:
    """Run a sample job in a JVM that dumps its classes at exit, and install the dump atomically."""
    dump = archive.with_name("incomplete.dump")
    with FileLock(archive.with_name(".lock")):
        if archive.exists():
            return
        dump.unlink(missing_ok=True)
        # The JVM exits when its Python process does, so that process must be a child.
        context = multiprocessing.get_context("fork")
        jvm_pid = context.Value("i", 0)
        job = context.Process(target=_run_sample_job, args=(dump, jars, jvm_pid))
        job.start()
        job.join()
        if job.exitcode == 0:
            _wait_for_exit(jvm_pid.value)
            dump.replace(archive)
        for pattern in ("*.jsa", "*.attempt"):
            files = sorted(archive.parent.glob(pattern), key=lambda file: file.stat().st_mtime)
            for file in files[:-MAX_ARCHIVE_COUNT]:
                file.unlink()


def _run_sample_job(dump: Path, jars: list[str], jvm_pid: Any) -> None:
    """Load the classes of an RDD shuffle, a DataFrame query and a Delta compaction."""
    from delta import DeltaTable

    from etl.engine.session import start_spark
    from etl.settings import SparkSettings

    conf = {"spark.driver.defaultJavaOptions": f'-XX:ArchiveClassesAtExit="{dump}"'}
    spark = start_spark(SparkSettings(jars=tuple(jars), conf=conf, class_archive=False), [])
    (jvm,) = psutil.Process().children()
    jvm_pid.value = jvm.pid
    offset = spark.sparkContext.broadcast(1)
    pairs = spark.sparkContext.parallelize(range(4), 2).map(lambda n: (n + offset.value, b"x"))
    pairs.partitionBy(2).collect()
    with tempfile.TemporaryDirectory() as directory:
        spark.range(0, 4, 1, 2).write.format("delta").save(directory)
        DeltaTable.forPath(spark, directory).optimize().executeCompaction()
        spark.read.format("delta").load(directory).groupBy("id").count().toArrow()
    spark.stop()


def _wait_for_exit(pid: int) -> None:
    deadline = time.monotonic() + DUMP_TIMEOUT_S
    with suppress(psutil.NoSuchProcess):
        jvm = psutil.Process(pid)
        while jvm.status() != psutil.STATUS_ZOMBIE:  # a container may have no init to reap it
            if time.monotonic() > deadline:
                jvm.kill()
                raise TimeoutError(f"The JVM did not exit within {DUMP_TIMEOUT_S} s.")
            time.sleep(0.2)


if __name__ == "__main__":
    os.nice(19)
    build_archive(Path(sys.argv[1]), sys.argv[2:])
