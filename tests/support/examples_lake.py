"""A tiny lake with published examples, and functions that extend and read it."""

from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etl.schemas import EXAMPLES, get_history_table
from etl.tables.data_files import read_data_files
from etl.tables.lake import Lake
from etl.tables.snapshot import LakeSnapshot
from safro.lake.example_shards import get_shard_day
from safro_pipeline.context import StepContext
from safro_pipeline.steps.examples import publish_examples
from tests.support.logs import ALWAYS, START

USER_COUNT, DAY_COUNT = 12, 13
WINDOW = {"examples": {"days": 12}}


def get_time(day_number, user=0):
    return START + timedelta(days=day_number, hours=1 + user)


def create_request(day_number, user, quality=0.25):
    """The `search_id` restarts each day."""
    results = [
        {"item_id": item, "position": position, "score_click": user / 16, "score_quality": quality}
        for item, position in (("b", 1), ("a", 2), ("c", None))
    ]
    request = {"search_id": f"s{user}", "user_id": f"u{user}", "ts": get_time(day_number, user)}
    return request | {"query": f"query {day_number}", "results": results}


def label_requests(cli, lake, requests, *options):
    path = lake.with_name("log.parquet")
    pq.write_table(pa.Table.from_pylist(requests), path)
    result = cli("label", path, "--lake", lake, *ALWAYS, *options)
    assert result.code == 0, result.stderr
    return result


def publish_days(lake, overrides=WINDOW):
    """Publish the examples, and return the numbers of the days that have new files."""
    before = list_files(lake)
    with (context := StepContext(Lake(lake), overrides)).lock_lake():
        publish_examples(context)
    shards = {file.partition["shard"] for file in list_files(lake) if file not in before}
    return sorted({(get_shard_day(shard) - START.date()).days for shard in shards})


def list_files(lake, table=EXAMPLES):
    return LakeSnapshot(str(lake), Lake(lake).read_manifest().tables).list_files(table)


def read_rows(lake, table=EXAMPLES):
    """Return the rows in training order, with NaN replaced so that they compare equal."""
    files = sorted(list_files(lake, table), key=lambda file: list(file.partition.values()))
    rows = read_data_files(table, files).to_pylist()
    return [{name: v if v == v else "NaN" for name, v in row.items()} for row in rows]


def discard_build_state(lake):
    manifest = Lake(lake).read_manifest()
    manifest.with_changes(examples_source=None, example_days={}).write(str(lake))


def assert_equals_full_rebuild(lake):
    manifest = Lake(lake).read_manifest()
    tables = EXAMPLES, get_history_table(manifest.history_features)
    expected = [read_rows(lake, table) for table in tables]
    discard_build_state(lake)
    assert len(publish_days(lake)) == len(manifest.example_days)
    assert [read_rows(lake, table) for table in tables] == expected
    assert Lake(lake).read_manifest().example_days == manifest.example_days


@pytest.fixture(scope="session")
def examples_lake(cli, tmp_path_factory):
    """Days 0 to 11 are complete. User 1 stops after day 7. Copy it to change it."""
    lake = tmp_path_factory.mktemp("examples") / "lake"
    requests = [
        create_request(day_number, user)
        for day_number in range(DAY_COUNT)
        for user in range(USER_COUNT)
        if user != 1 or day_number <= 7
    ]
    label_requests(cli, lake, requests)
    assert publish_days(lake) == list(range(11))
    return lake
