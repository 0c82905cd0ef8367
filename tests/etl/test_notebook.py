import pytest

from etl.engine import tasks
from etl.notebook import label_searches
from etl.schemas import LABELS
from etl.settings import LabelSettings
from safro.errors import InputError
from tests.support.logs import assert_labels_equal, generate_log, get_day, get_time, to_table
from tests.support.reference import compute_reference_labels

SETTINGS = LabelSettings(related="always", baseline_min_users=4)


def test_labels_equal_the_reference_in_a_session_with_another_zone(spark, monkeypatch):
    monkeypatch.setattr(tasks, "_MIN_TASK_BYTES", 1)  # several partitions, despite the size
    rows = generate_log(2, users=20, days=12)
    activity = [(f"{user:03d}", get_time(user % 12, 100)) for user in range(20)]
    session = spark.newSession()
    session.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    labels = label_searches(
        session.createDataFrame(to_table(rows)).withColumnRenamed("user_id", "who"),
        SETTINGS,
        columns={"user_id": "who"},
        timezone="America/New_York",
        through=get_day(10),
        activity=session.createDataFrame(activity, "user_id string, ts timestamp"),
    )
    expected = compute_reference_labels(
        rows, get_day(10), SETTINGS, "America/New_York", activity=activity
    )
    assert_labels_equal(labels.toArrow().to_pylist(), expected)
    assert session.conf.get("spark.sql.session.timeZone") == "Asia/Tokyo"


def test_daylight_saving_adds_no_hour_and_through_is_inferred(spark):
    rows = [
        ("zoned", "2026-03-08T01:59-05:00", "a"),
        ("zoned", "2026-03-08T03:01-04:00", "b"),
        ("local", "2026-03-08 01:59", "a"),
        ("local", "2026-03-08 03:01", "b"),
        ("local", "2026-03-09 03:01", "waiting"),
        ("fast clock", "2026-06-01 00:00", "waiting"),
    ]
    log = spark.createDataFrame(to_table(rows))
    labels = label_searches(log, SETTINGS, timezone="America/New_York").collect()
    assert sorted((row.query, row.gap_s) for row in labels) == [("a", 120)] * 2 + [("b", None)] * 2


def test_empty_log_has_no_labels_and_a_missing_column_is_refused(spark):
    log = spark.createDataFrame([], "user_id string, ts timestamp, query string")
    labels = label_searches(log, SETTINGS)
    assert (labels.columns, labels.count()) == (list(LABELS.columns), 0)
    with pytest.raises(InputError, match="query"):
        label_searches(spark.createDataFrame([("u", get_time(0))], "user_id string, ts timestamp"))
