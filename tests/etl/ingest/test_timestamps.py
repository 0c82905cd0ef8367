from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.ingest.timestamps import MISSING, TimeFormat, parse_times
from etl.ingest.zones import compute_day_numbers, convert_clock_to_instant
from tests.support.ingest import parse_inputs, parse_log

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
INSTANT = datetime(2026, 3, 13, 14, 5, tzinfo=UTC)  # 10:05 in New York


def format_log(times):
    return "user_id\tts\tquery\n" + "".join(f"u\t{time}\tq\n" for time in times)


@pytest.mark.parametrize(
    "text",
    [
        *("2026-03-13T14:05:00Z", "2026-03-13 10:05", "2026-3-13 10:05:00,000"),
        *("2026-03-13 14:05:00+00", "2026-03-13T22:05:00.000000000+0800"),
        *("2026-03-13 14:05:00 UTC", "2026-03-13 15:05:00 +0100 CET", "2026-03-13 07:05:00 PDT"),
        *("2026-03-13 23:05:00 Asia/Tokyo", "2026-03-13T15:05+01:00[Europe/Paris]"),
        *("1773410700", "1773410700.0", "1.7734107E9", "1.7734107e+12", "1773410700000000000"),
        *("13.03.2026 10:05", "3/13/2026 10:05:00 AM", "2026/3/13 10:05", "2026年3月13日 10:05"),
        *("Fri, 13 Mar 2026 14:05:00 GMT", "March 13, 2026 10:05 AM", "20260313100500"),
        *("13/Mar/2026:14:05:00 +0000", "Fri Mar 13 14:05:00 UTC 2026", "20260313T140500Z"),
    ],
)
def test_time_spelling_needs_no_setting(parse_content, text):
    log = parse_content(format_log([text]), timezone="America/New_York")
    assert log.list_values("ts") == [INSTANT]


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("dd/MM/yyyy HH:mm", "13/03/2026 10:05"),
        ("MM/dd/yy h:mm a", "03/13/26 10:05 am"),
        ("yyyy-MM-dd'T'HH:mm:ss'Z'", "2026-03-13T14:05:00Z"),
        ("yyyy-MM-dd HH:mm[:ss][.SSS]XXX", "2026-03-13 19:35+05:30"),
        ("yyyyMMddHHmmssSSS", "20260313100500000"),
        ("yyyy-DDD kk:mm VV", "2026-072 15:05 Europe/Paris"),
        ("d MMMM yyyy 'at' H 'o''clock' m", "13 March 2026 at 10 o'clock 5"),
        ("epoch_ms", "1773410700000"),
    ],
)
def test_time_format_is_a_spark_pattern(parse_content, pattern, text):
    log = parse_content(format_log([text]), time_format=pattern, timezone="America/New_York")
    assert log.list_values("ts") == [INSTANT]


@pytest.mark.parametrize(
    "text",
    [
        *("2026-02-30 10:00:00", "2026-13-01 10:00", "2026-03-13 25:00", "1989-12-31 23:59:59Z"),
        *("2026-03-13 10:00 CST", "2026-03-13 10:00 Mars/Base", "970916105432", "-1", "9" * 19),
    ],
)
def test_invalid_time_is_unreadable(text):
    assert parse_times(pa.array([text]), TimeFormat("UTC")).microseconds.tolist() == [MISSING]


def test_day_month_order_is_inferred_from_rows_past_the_sample(parse_content):
    log = parse_content(format_log(["03/04/2026 10:05"] * 20_000 + ["13/04/2026 10:05"]))
    assert {day.month for day in log.statistics.days} == {4}


def test_clock_us_is_stored_only_for_times_without_a_zone(parse_content):
    log = parse_content(
        format_log(["2026-03-13 10:05", "2026-03-13 10:05Z"]), timezone="Asia/Tokyo"
    )
    assert log.list_values("clock_us") == [1773396300_000_000, None]


def test_int96_timestamps_are_instants(tmp_path):
    table = pa.table({"user_id": ["u"], "ts": [INSTANT], "query": ["q"]})
    pq.write_table(
        table, tmp_path / "log", use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert parse_log(tmp_path, timezone="Asia/Tokyo").list_values("ts") == [INSTANT]


def test_activity_needs_only_dates(tmp_path):
    (tmp_path / "days.csv").write_text("user_id,ts\nu,2026-03-13\n")
    pq.write_table(pa.table({"user_id": ["u"], "ts": [INSTANT.date()]}), tmp_path / "days.parquet")
    activity = parse_inputs(activity=[tmp_path], timezone="America/New_York")["activity"]
    assert activity.list_values("day") == [INSTANT.date()] * 2


@given(
    st.sampled_from(
        ["America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu", "America/Vancouver"]
    ),
    st.sampled_from([datetime(2026, 3, 8), datetime(2026, 11, 1), datetime(2026, 10, 4)]),
    st.integers(0, 6 * 3600),
)
def test_zone_arithmetic_equals_zoneinfo_around_transitions(zone, midnight, seconds):
    clock, microsecond = midnight + timedelta(seconds=seconds), timedelta(microseconds=1)
    clock_us = np.array([(clock.replace(tzinfo=UTC) - EPOCH) // microsecond])
    instant = clock.replace(tzinfo=ZoneInfo(zone))
    assert convert_clock_to_instant(clock_us, zone)[0] == (instant - EPOCH) // microsecond
    local_day = clock.replace(tzinfo=UTC).astimezone(ZoneInfo(zone)).date()
    assert compute_day_numbers(clock_us, zone)[0] == (local_day - EPOCH.date()).days
