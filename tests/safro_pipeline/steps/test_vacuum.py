import shutil
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etl.schemas import EXAMPLES
from etl.tables.lake import Lake
from safro.lake.delta_files import list_data_files, open_delta_table
from safro_pipeline.context import StepContext
from safro_pipeline.run_record import RunRegistry
from safro_pipeline.steps.vacuum import expire_old_files
from tests.support.small_lake import age_files, commit_user, publish_user, read_users

KEEP_NOTHING = {"retention": {"version_days": 0}}
SPARK_FILE = "part-00000-00000000-218e-40b1-840e-2fe41d17b63a.c000.snappy.parquet"


@pytest.fixture
def format_1_lake(format_1):
    return Lake(format_1 / "lake")


def count_files(directory, pattern="*.parquet"):
    return len(list(Path(directory).glob(pattern)))


def copy_run(lake, run_id, **changes):
    registry = RunRegistry(lake.location)
    run = registry.find_run("first")
    created = registry.list_runs()[-1].created + timedelta(days=1)
    shutil.copytree(registry.get_run_path("first"), registry.get_run_path(run_id))
    registry.save_run(run.model_copy(update={"run_id": run_id, "created": created, **changes}))


def test_expire_old_files_keeps_versions_that_were_recently_current(tmp_path):
    publish_user(tmp_path, "ann")
    publish_user(tmp_path, "bob")
    age_files(tmp_path, days=8)
    lake = publish_user(tmp_path, "cat")
    expire_old_files(StepContext(lake, {}))
    assert count_files(tmp_path, "activity/day=*/*") == 2
    assert read_users(lake, version=1) == ["bob"]


def test_expire_old_files_deletes_only_files_that_safro_wrote(format_1_lake):
    day = Path(format_1_lake.get_path("events", "day=2025-03-04"))
    orphan = shutil.copy(next(day.glob("*.parquet")), day / SPARK_FILE.replace("0000-0", "0001-0"))
    foreign = [day / SPARK_FILE, day.parent / "log.parquet", day.parents[1] / "models/notes.txt"]
    for path in foreign:
        pq.write_table(pa.table({"user_id": ["ann"], "query": ["sofa"]}), path)
    expire_old_files(StepContext(format_1_lake, KEEP_NOTHING))
    assert all(path.exists() for path in foreign)
    assert not orphan.exists()
    for name, version in format_1_lake.read_manifest().tables.items():
        files = list_data_files(format_1_lake.get_path(name), version)
        assert all(Path(file.location).exists() for file in files)


def test_disk_use_is_bounded_over_many_nights(format_1_lake):
    lake, file_counts = format_1_lake, []
    served_users = read_users(lake, EXAMPLES)
    for night in range(36):
        publish_user(lake.location, f"user-{night}", EXAMPLES)
        copy_run(lake, f"night-{night}", manifest=lake.read_manifest())
        Path(lake.get_path("quality", "past", f"20300101T0000{night:02}-label.json")).touch()
        if night % 12 == 11:
            retention = {"version_days": 0, "run_count": 2, "quality_result_count": 3}
            expire_old_files(StepContext(lake, {"retention": retention}))
            file_counts.append(count_files(lake.location, "**/*"))

    assert len(set(file_counts)) == 1
    assert [run.run_id for run in lake.registry.list_runs()] == ["first", "night-34", "night-35"]
    version = lake.read_manifest().tables["examples"]
    assert list(lake.read_manifest().expired) == [version - 1]
    assert read_users(lake, EXAMPLES, version=0) == served_users  # of the promoted run
    assert read_users(lake, EXAMPLES) == ["user-35"]
    assert open_delta_table(lake.get_path("examples")).version() == version


def test_vacuum_starts_no_spark_for_fewer_than_min_files(cli, tmp_path):
    for index in range(3):
        publish_user(tmp_path, f"user-{index}", append=True)
    result = cli("vacuum", "--lake", tmp_path, "--keep-days", 0, "--min-files", 3)
    assert result.code == 0 and "Spark" not in result.stderr
    assert count_files(tmp_path, "activity/day=*/*.parquet") == 3


def test_vacuum_restores_and_compacts_a_table_with_a_trimmed_log(cli, spark, tmp_path):
    user_ids = [f"user-{index:02}" for index in range(12)]
    for user_id in user_ids:
        lake = publish_user(tmp_path, user_id, append=True)
    expire_old_files(StepContext(lake, KEEP_NOTHING))
    commit_user(lake, "unpublished", append=True)

    assert cli("vacuum", "--lake", tmp_path, "--keep-days", 0).code == 0
    assert count_files(tmp_path, "activity/day=*/*.parquet") == 1
    assert read_users(lake) == user_ids
    assert spark.read.format("delta").load(lake.get_path("activity")).count() == 12
    assert len(read_users(publish_user(tmp_path, "later", append=True))) == 13
