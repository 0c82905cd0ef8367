"""A Spark Connect server on loopback, started from the pyspark package."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pyspark
import pytest

from etl.engine.jars import JarCache
from tests.support.s3_server import LOOPBACK, find_free_port, start_server


@pytest.fixture(scope="module")
def connect_server(spark):
    """The server's URL. Use it from a subprocess: this process has a session of the other kind.

    The `spark` fixture has downloaded Delta's JARs.
    """
    spark_home, port = Path(pyspark.__file__).parent, find_free_port()
    conf = {
        "spark.connect.grpc.binding.address": LOOPBACK,
        "spark.connect.grpc.binding.port": port,
        "spark.driver.host": LOOPBACK,
        "spark.driver.bindAddress": LOOPBACK,
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": 2,
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC -XX:TieredStopAtLevel=1",
        "spark.driver.extraClassPath": os.pathsep.join(JarCache().list_jars()),
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    }
    with ExitStack() as stack:
        start_server(
            stack,
            port,
            *("env", f"SPARK_HOME={spark_home}", f"PYSPARK_PYTHON={sys.executable}"),
            *(spark_home / "bin" / "spark-submit", "--master", "local[2]"),
            *("--class", "org.apache.spark.sql.connect.service.SparkConnectServer"),
            *(word for name, value in conf.items() for word in ("--conf", f"{name}={value}")),
            "spark-internal",
        )
        yield f"sc://{LOOPBACK}:{port}"
