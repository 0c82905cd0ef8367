"""A team's own feature table in `examples`, `history`, the data loader and the models."""

import json
import shutil
import subprocess
import sys
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

import training
from etl.jobs.examples.user_features import UserFeatureTable
from etl.jobs.forget.denylist import Denylist
from etl.settings import UserFeatureSettings
from etl.tables.lake import Lake
from etl.tables.staged_results import read_staged_results
from safro import Histories, Ranker
from safro.errors import InputError
from safro.history import HISTORY_FEATURES
from safro.identity import DEFAULT_ANONYMOUS_IDS
from safro_pipeline.run_record import RunRegistry
from safro_pipeline.steps.runs import load_training_context
from tests.support.examples_lake import (
    WINDOW,
    assert_equals_full_rebuild,
    create_request,
    label_requests,
    publish_days,
    read_rows,
)
from tests.support.logs import START, read_table
from training.data.examples import SPLITS

nan = np.nan


def get_day(day_number):
    return START.date() + timedelta(days=day_number)


def write_features(path, rows):
    """`rows` are (user id, day number, spend). `is_member` is true on even days."""
    columns = [
        {"user_id": u, "day": get_day(n), "spend": v, "Is_Member": n % 2 == 0} for u, n, v in rows
    ]
    write_deltalake(path, pa.Table.from_pylist(columns), mode="overwrite")


def read_spend(lake, user_id):
    """Return the user's `spend` in the examples, by day number."""
    rows = [row for row in read_rows(lake) if row["user_id"] == user_id]
    return {(r["day"] - START.date()).days: np.frombuffer(r["history"], "<f4")[-1] for r in rows}


def stage_table(spark, path, days, **settings):
    """Return the rows as of `days`, sorted by day and user, as tuples."""
    settings = UserFeatureSettings(table=str(path), **settings)
    table = UserFeatureTable.read(spark, settings, DEFAULT_ANONYMOUS_IDS)
    table.digest_days(get_day(-30), max(days))
    files = table.stage_days(str(path.parent), days, Denylist(bytes(32)))
    parts = [read_staged_results(files[day], day).sort_by("user_id") for day in sorted(files)]
    return [tuple(row.values()) for part in parts for row in part.to_pylist()]


# A value is its row's day number, so a value from the future is recognisable.
DAILY_ROWS = [(user_id, n, float(n)) for user_id in ("u0", "u2") for n in range(20)]
OTHER_ROWS = [("u3", -22, 7.0), ("u4", 1, 5.0), ("u4", 4, None), ("idle", 3, 8.0)]


@pytest.fixture(scope="module")
def featured_lake(examples_lake, tmp_path_factory):
    lake = shutil.copytree(examples_lake, tmp_path_factory.mktemp("featured") / "lake")
    write_features(table := lake.with_name("features"), DAILY_ROWS + OTHER_ROWS)
    assert publish_days(lake, WINDOW | {"user_features": {"table": str(table)}}) == list(range(11))
    return lake


@pytest.fixture
def lake(featured_lake, tmp_path):
    """A copy whose settings name its own copy of the table, `features`."""
    shutil.copytree(featured_lake.parent, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "lake" / "manifest.json"
    path.write_text(path.read_text().replace(str(featured_lake.parent), str(tmp_path)))
    return path.parent


def test_examples_have_the_newest_row_before_the_lag_and_no_future_value(featured_lake):
    expected = {
        "u0": [nan, nan, *range(9)],
        "u3": [7] * 8 + [nan] * 3,  # the row leaves the window of 28 days
        "u4": [nan] * 3 + [5] * 3 + [nan] * 5,  # a newer null replaces the value
        "u5": [nan] * 11,
    }
    for user_id, values in expected.items():
        np.testing.assert_equal(read_spend(featured_lake, user_id), dict(enumerate(values)))


def test_history_has_the_values_of_the_last_complete_day(spark, cli, featured_lake):
    histories = Histories.load(featured_lake)
    assert list(histories["u0"].items())[-2:] == [("is_member", 0), ("spend", 11)]
    assert np.isnan([histories["u3"]["spend"], histories["idle"]["searches_28"]]).all()
    assert histories["idle"]["spend"] == 8
    stored = spark.read.format("delta").load(str(featured_lake / "history"))
    assert stored.where("user_id = 'u2'").first().spend == 11
    header = cli("export", "history", "--lake", featured_lake).stdout.splitlines()[0]
    assert header.endswith(",is_member,spend")
    assert not any('spend\\":' in p.read_text() for p in featured_lake.glob("history/_d*/*.json"))


def test_data_loader_names_the_features_of_its_version(featured_lake):
    loader = training.create_data_loader(featured_lake)
    assert loader.history_features == (*HISTORY_FEATURES, "is_member", "spend")
    batches = [b for split in SPLITS for b in training.create_data_loader(featured_lake, split)]
    assert np.nanmax(np.concatenate([batch["history"][:, -1] for batch in batches])) == 8
    earlier = training.create_data_loader(featured_lake, version=0)
    assert earlier.history_features == HISTORY_FEATURES
    assert next(iter(earlier))["history"].shape[1] == len(HISTORY_FEATURES)


@pytest.mark.slow
@pytest.mark.ci
def test_nights_with_a_changing_table_equal_a_full_rebuild(cli, lake):
    manifest, table = Lake(lake).read_manifest(), lake.with_name("features")
    write_features(table, [*OTHER_ROWS, *DAILY_ROWS, ("u5", 12, 1e9)])  # later than any window
    assert publish_days(lake) == []
    assert Lake(lake).read_manifest() == manifest

    rows = [*OTHER_ROWS, *DAILY_ROWS, ("u5", 12, 1e9), ("u5", 6, 3.0)]
    write_features(table, rows)
    assert publish_days(lake) == [8, 9, 10]
    for day_number in (13, 14):
        label_requests(cli, lake, [create_request(day_number, user) for user in range(12)])
        publish_days(lake)
    assert list(read_spend(lake, "u5").values())[-5:] == [3] * 5
    assert Histories.load(lake)["u5"]["spend"] == 1e9
    assert_equals_full_rebuild(lake)

    manifest = Lake(lake).read_manifest()
    write_features(table, [*rows, ("u5", 6, 4.0)])
    with pytest.raises(InputError, match=f"several rows for one user on {get_day(6)}"):
        publish_days(lake)
    assert Lake(lake).read_manifest() == manifest

    publish_days(lake, WINDOW | {"user_features": {"table": ""}})
    assert tuple(Histories.load(lake)["u0"]) == HISTORY_FEATURES
    assert {len(row["history"]) for row in read_rows(lake)} == {4 * len(HISTORY_FEATURES)}


@pytest.mark.slow
@pytest.mark.ci
def test_forgotten_users_stay_out_although_the_table_has_them(cli, lake):
    (ids := lake.with_name("ids")).write_text("u0\nidle\n")
    assert cli("forget", "--users", ids, "--lake", lake).code == 0
    for _ in range(2):
        paths = [*lake.glob("history/*.parquet"), *lake.glob("examples/*/*/*.parquet")]
        stored = {user for path in paths for user in pq.read_table(path)["user_id"].to_pylist()}
        assert stored.isdisjoint({"u0", "idle"})
        assert (Histories.load(lake)["u2"]["spend"], read_spend(lake, "u2")[10]) == (11, 8)
        assert not (lake / "_safro_staging").exists()
        publish_days(lake)


@pytest.mark.slow
def test_spark_connect_joins_the_same_features(connect_server, featured_lake, lake):
    manifest = Lake(lake).read_manifest()
    manifest.with_changes(examples_source=None, example_days={}).write(str(lake))
    program = (
        "import json, sys, pathlib; from tests.support.examples_lake import publish_days\n"
        "assert len(publish_days(pathlib.Path(sys.argv[1]), json.loads(sys.argv[2]))) == 11"
    )
    overrides = json.dumps(WINDOW | {"spark": {"master": connect_server}})
    subprocess.run([sys.executable, "-c", program, lake, overrides], check=True)
    assert read_rows(lake) == read_rows(featured_lake)


@pytest.mark.slow
def test_model_is_served_the_features_that_it_trained_on(cli, trained_lake, tmp_path):
    lake = shutil.copytree(trained_lake, tmp_path / "lake")
    user_days = {(row["user_id"], row["day"]) for row in read_table(lake, "labels")}
    rows = [{"user_id": u, "day": day, "spend": int(u[1:]) % 50} for u, day in sorted(user_days)]
    pq.write_table(pa.Table.from_pylist(rows), table := tmp_path / "features.parquet")
    options = [f"user_features.table={table}", "training.reward_model_epochs=1"]
    result = cli("train", "--lake", lake, "--run-id", "own", *(f"--set={o}" for o in options))
    assert result.code == 0, result.stderr  # the incumbent, which lacks `spend`, is evaluated too

    run = RunRegistry(str(lake)).find_run("own")
    context = load_training_context(Lake(lake), run)
    index = context.features.columns.index("history:spend")
    block = next(context.examples.read_blocks("test", 500))
    request = context.encode_request(block, context.fusion.compute_terms(block.scores))
    histories = Histories.load(lake)
    served = context.features.encode_histories([histories[user] for user in block.user_id])
    is_known = ~np.isnan(trained := request["dense_features"][:, index])
    assert is_known.sum() > 100
    np.testing.assert_allclose(trained[is_known], np.arcsinh(served[is_known, index]), rtol=1e-6)

    def choose_weights(model, spend):
        changed = [{**histories[user], "spend": spend} for user in block.user_id]
        return Ranker.load(lake, model).rank_batch(block.query, block.scores, None, changed).weights

    assert (choose_weights("own", 0) != choose_weights("own", 49)).any()
    assert (choose_weights("first", 0) == choose_weights("first", 49)).all()


@pytest.mark.parametrize(
    "days",
    [
        [str(get_day(0)), str(get_day(1))],
        pytest.param([int(f"{get_day(n):%Y%m%d}") for n in (0, 1)], marks=pytest.mark.slow),
        pytest.param(
            pa.array([get_day(0), get_day(1)]).cast(pa.timestamp("us")), marks=pytest.mark.slow
        ),
    ],
    ids=["text", "integer", "timestamp"],
)
def test_ids_days_and_values_are_normalised(spark, tmp_path, days):
    columns = {
        "Member": [101.0, 101.0, 0.0, None],
        "dt": pa.array(days).take([0, 1, 1, 1]),
        "spend": [Decimal("1.5"), None, Decimal(1), Decimal(1)],
        "ratio": [np.inf, 2.0, 1.0, 1.0],
        "country": ["NZ"] * 4,
    }
    pq.write_table(pa.table(columns), path := tmp_path / "features.parquet")
    settings = {"user_id": "member", "day": "dt", "columns": ("spend", "ratio")}
    rows = stage_table(spark, path, [get_day(0), get_day(2)], **settings)
    np.testing.assert_equal(rows, [("101", get_day(0), nan, 1.5), ("101", get_day(2), 2, nan)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"user_id": ["101", "101.0"]}, "several rows for one user on"),
        ({"user_id": None}, "has no column user_id"),
        ({"user_id": [True, False]}, "must be text or a number"),
        ({"spend": ["low", "high"]}, "spend .* has type string"),
        ({"spend": None}, "has 0 feature columns"),
        ({f"f{index}": [1, 2] for index in range(64)}, "has 65 feature columns"),
        ({"idle_days": [1, 2]}, "feature name 'idle_days'"),
        ({"a=b": [1, 2]}, "feature name 'a=b'"),
        ({"day": [datetime(2026, 3, 1, 9, 30)] * 2}, "is not a date"),
        ({"day": [get_day(-99)] * 2}, "has no row from"),
    ],
)
def test_invalid_table_raises_input_error(spark, tmp_path, changes, message):
    columns = {"user_id": ["a", "b"], "day": [get_day(0)] * 2, "spend": [1, 2]} | changes
    rows = pa.table({name: values for name, values in columns.items() if values})
    pq.write_table(rows, path := tmp_path / "features.parquet")
    with pytest.raises(InputError, match=message):
        stage_table(spark, path, [get_day(0)])


@pytest.mark.parametrize("name", ["missing", "features.csv"])
def test_unreadable_table_raises_input_error(spark, tmp_path, name):
    (tmp_path / "features.csv").write_text("user_id,day,spend\n")
    with pytest.raises(InputError, match=r"as Delta or Parquet\. \[\w+"):
        stage_table(spark, tmp_path / name, [get_day(0)])
