import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from etl.settings import SparkSettings
from safro_cli.main import main
from tests.support.cloud_emulators import azure_container, google_bucket  # noqa: F401
from tests.support.connect_server import connect_server  # noqa: F401
from tests.support.examples_lake import examples_lake  # noqa: F401
from tests.support.s3_server import bucket, fault_proxy  # noqa: F401
from tests.support.trained_lake import trained_lake  # noqa: F401

os.environ.setdefault("SE_AVOID_STATS", "true")  # Selenium reports usage by default

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The test data is tiny: compiling and splitting the work would cost more than doing it.
TINY_DATA = {
    "spark.sql.shuffle.partitions": 2,
    "spark.driver.extraJavaOptions": "-XX:+UseParallelGC -XX:TieredStopAtLevel=1 "
    "-XX:ReservedCodeCacheSize=256m",
}


class CommandResult(NamedTuple):
    code: int
    stdout: str
    stderr: str


@pytest.fixture(scope="session")
def spark():
    from etl.engine.session import start_spark

    return start_spark(SparkSettings(master="local[2]", conf=TINY_DATA), [])


@pytest.fixture(scope="session")
def cli_without_spark():
    """Run a `safro` command in this process."""

    def run_command(*arguments):
        result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
        return CommandResult(result.exit_code, result.stdout, result.stderr)

    return run_command


@pytest.fixture(scope="session")
def cli(spark, cli_without_spark):
    """Run a `safro` command in this process, on the shared Spark session."""
    return cli_without_spark


@pytest.fixture(scope="session")
def real_data():
    """The directory of public logs, which the repository does not hold."""
    if not os.getenv("SAFRO_REAL_DATA"):
        pytest.skip("set SAFRO_REAL_DATA to the directory of public logs")
    return Path(os.environ["SAFRO_REAL_DATA"])


@pytest.fixture
def format_1(tmp_path):
    """A copy of what release f49ef8f wrote: `lake`, `bundle`, `inputs` and `decisions.json`."""
    archive = Path(__file__).parent / "fixtures" / "format_1.tar.xz"
    shutil.unpack_archive(archive, tmp_path / "format_1")
    return tmp_path / "format_1"
