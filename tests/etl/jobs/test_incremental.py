"""However rows are split over runs and tasks, the lake ends as one backfill would leave it."""

import random
from datetime import timedelta

import pytest

from etl.engine import tasks
from etl.schemas import LABELS
from etl.settings import LabelSettings
from etl.tables.snapshot import LakeSnapshot
from safro.lake.manifest import Manifest
from tests.support.logs import (
    add_reused_ids,
    assert_labels_equal,
    generate_log,
    get_day,
    get_time,
    read_table,
    write_parquet,
)
from tests.support.reference import compute_reference_labels

# Short windows and low user thresholds, so that a small log reaches every rule.
CONSTANTS = {
    "related": "always",
    "gap_days": 2,
    "baseline_days": 4,
    "baseline_min_users": 4,
    "thin_min_users": 8,
}
SETTINGS = [f"--set=labels.{name}={value}" for name, value in CONSTANTS.items()]
TABLES = ("events", "searches", "user_days", "labels")
RUN_SPECIFIC_FIELDS = {
    "days": {"__all__": {"satisfaction_sum"}},  # depends on the order of summation
    **dict.fromkeys(("tables", "ingest", "day_revisions"), True),
}


def split_into_nights(seed, night_count):
    """Return (rows, through) per night. Some rows are early, late or repeated."""
    rng = random.Random(seed)
    rows = add_reused_ids(generate_log(seed, users=30), seed)
    # One search that is refreshed for three days, and then reformulated.
    start = get_time(rng.randrange(8, 18), 100)
    rows += [("pager", start + timedelta(minutes=25 * n), "news", None) for n in range(180)]
    rows.append(("pager", start + timedelta(minutes=25 * 179 + 1), "news today", None))
    ends = [*sorted(rng.sample(range(10, 23), night_count - 1)), 23]
    batches, last_night = [[] for _ in ends], night_count - 1
    for row in rows:
        due = next((n for n, end in enumerate(ends) if row[1].date() <= get_day(end)), last_night)
        is_recent = (get_day(ends[due]) - row[1].date()).days < 3
        # The first night's last day is mostly late, which makes it thin.
        late_probability = 0.95 if row[1].date() == get_day(ends[0]) else 0.1 * is_recent
        batches[min(due + (rng.random() < late_probability), last_night)].append(row)
        if is_recent and rng.random() < 0.1:
            batches[rng.randrange(max(due - 1, 0), night_count)].append(row)
    return list(zip(batches, map(get_day, ends), strict=True))


def list_oldest_label_files(lake):
    snapshot = LakeSnapshot(str(lake), Manifest.read(str(lake)).tables)
    return snapshot.list_files(LABELS, last_day=get_day(0))


@pytest.mark.parametrize(
    ("seed", "night_count"),
    [(1, 4), *(pytest.param(seed, 6, marks=pytest.mark.slow) for seed in range(2, 6))],
)
def test_nightly_runs_equal_one_backfill(cli, tmp_path, monkeypatch, seed, night_count):
    monkeypatch.setattr(tasks, "_MIN_TASK_BYTES", 1)  # several tasks, despite the size
    nightly, backfill, fed_rows = tmp_path / "nightly", tmp_path / "backfill", []
    for night, (rows, through) in enumerate(split_into_nights(seed, night_count)):
        file = write_parquet(tmp_path / f"{night}.parquet", rows)
        assert cli("label", file, "--lake", nightly, "--through", through, *SETTINGS).code == 0
        fed_rows += rows
        expected = compute_reference_labels(fed_rows, through, LabelSettings(**CONSTANTS))
        assert_labels_equal(read_table(nightly, "labels"), expected)
        if night == 0:
            assert Manifest.read(str(nightly)).days[through].thin
            oldest_files = list_oldest_label_files(nightly)
    assert list_oldest_label_files(nightly) == oldest_files != []

    all_files = tmp_path / "*.parquet"
    assert cli("label", all_files, "--lake", backfill, "--through", through, *SETTINGS).code == 0
    for table in TABLES:
        assert read_table(nightly, table) == read_table(backfill, table), table
    actual, expected = (
        Manifest.read(str(lake)).model_dump(exclude=RUN_SPECIFIC_FIELDS)
        for lake in (nightly, backfill)
    )
    assert actual == expected
