import math
from pathlib import Path

import pytest

from etl.jobs.metrics.day_totals import DayTotalsReader
from etl.schemas import EVENTS, REJECTS
from etl.tables.data_files import DataFileWriter
from etl.tables.lake import Lake
from etl.tables.snapshot import LakeSnapshot, TableChange
from tests.support.logs import get_day
from tests.support.small_lake import commit_changes
from tests.support.tables import build_rows

DAYS = [get_day(number) for number in range(3)]


def append_rows(snapshot, table, rows):
    files = DataFileWriter(snapshot.lake).write_rows(table, build_rows(table, rows))
    return LakeSnapshot(
        snapshot.lake, commit_changes(Lake(snapshot.lake), [TableChange(table, files)]).tables
    )


def read_totals(spark, snapshot, objectives=("click",)):
    return DayTotalsReader(spark, snapshot, objectives).read_totals(DAYS)


@pytest.fixture
def snapshot(tmp_path):
    events = [{"day": day, "scores": {"click": [-2.0, 1.0, None]}} for day in DAYS]
    return append_rows(LakeSnapshot(str(tmp_path), {}), EVENTS, events)


def test_scores_and_log_rejects_are_read_from_the_tables(spark, snapshot):
    rejects = [{"day": DAYS[-1], "source": source} for source in ("log", "log", "feedback")]
    totals = read_totals(spark, append_rows(snapshot, REJECTS, rejects))
    assert [totals[day].rejected_rows for day in DAYS] == [0, 0, 2]
    low, high = math.asinh(-2), math.asinh(1)
    expected = pytest.approx([2, low + high, low**2 + high**2], rel=1e-5)
    assert all(totals[day].score_moments["click"] == expected for day in DAYS)


def test_only_changed_days_are_read_again(spark, snapshot):
    before = read_totals(spark, snapshot)
    Path(snapshot.list_files(EVENTS, DAYS[0], DAYS[0])[0].location).unlink()
    snapshot = append_rows(snapshot, EVENTS, [{"day": DAYS[1], "scores": {"click": [0.0]}}])
    after = read_totals(spark, snapshot)
    assert after[DAYS[0]] == before[DAYS[0]]
    assert [after[day].score_moments["click"][0] for day in DAYS] == [2, 3, 2]


def test_new_objective_and_damaged_cache_are_recomputed(spark, snapshot):
    expected = read_totals(spark, snapshot)
    totals = read_totals(spark, snapshot, ("click", "sales"))
    assert totals[DAYS[0]].score_moments["sales"] == [0, 0, 0]
    Path(snapshot.lake, "quality", "day_totals.json").write_bytes(b"\xff{")
    assert read_totals(spark, snapshot) == expected
