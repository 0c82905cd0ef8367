"""Starting Spark for a step."""

import importlib
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from etl.tables.lake import Lake
from safro.lake import storage
from safro_pipeline.progress import log_step
from safro_pipeline.settings import Settings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def open_spark(lake: Lake, settings: Settings, inputs: Sequence[str] = ()) -> SparkSession:
    """Return a session that can reach the lake and the locations `inputs`."""
    with log_step("Starting Spark"):
        from etl.engine.session import start_spark

        return start_spark(settings.spark, [lake.location, *map(storage.resolve_location, inputs)])


def preload_module(name: str) -> None:
    """Import a slow module in a thread, while the caller waits for the JVM."""
    import pyspark.sql  # noqa: F401  (both threads need it, and must not race to import it)

    threading.Thread(target=importlib.import_module, args=(name,)).start()
