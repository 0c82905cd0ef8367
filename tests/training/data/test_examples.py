from collections import Counter
from datetime import date
from pathlib import Path

import numpy as np
import pytest

from etl.schemas import EXAMPLES
from etl.tables.commits import LakeSnapshot, TableChange
from etl.tables.data_files import DataFileWriter
from safro.errors import LakeStateError
from safro.lake.example_shards import get_first_shard
from safro.lake.manifest import Manifest
from tests.support.tables import build_rows
from training.data.examples import Examples

ROW_COUNTS = {date(2026, 3, 1): 1000, date(2026, 3, 2): 3000, date(2026, 3, 3): 2000}


def create_examples(lake):
    """Every tenth row is explored."""
    rows = [
        {
            "search_id": f"{day}-{index}",
            "day": day,
            "candidates": 1 + index % 3,
            "propensity": 0.8 if index % 10 else 0.01,
            "split": "train",
            "shard": get_first_shard(day),
        }
        for day, count in ROW_COUNTS.items()
        for index in range(count)
    ]
    files = DataFileWriter(str(lake)).write_rows(EXAMPLES, build_rows(EXAMPLES, rows))
    LakeSnapshot(str(lake), {}).commit_changes([TableChange(EXAMPLES, files)])
    return Examples(str(lake), 0)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return create_examples(tmp_path_factory.mktemp("lake"))


def read_column(blocks, name):
    return [value for block in blocks for value in getattr(block, name).tolist()]


def test_read_blocks_yields_every_row_once_in_an_order_that_file_names_do_not_affect(
    examples, tmp_path
):
    search_ids = read_column(examples.read_blocks("train"), "search_id")
    assert len(set(search_ids)) == len(search_ids) == examples.count_searches("train") == 6000
    assert read_column(create_examples(tmp_path).read_blocks("train"), "search_id") == search_ids
    assert list(examples.read_blocks("test")) == []


def test_limit_samples_each_day_in_proportion(examples):
    days = Counter(read_column(examples.read_blocks("train", 600), "day"))
    assert days == {day: count // 10 for day, count in ROW_COUNTS.items()}


def test_processes_get_disjoint_rows(examples):
    parts = [
        read_column(examples.select_shard(i, 2).read_blocks("train"), "search_id") for i in (0, 1)
    ]
    assert all(parts)
    assert sorted(parts[0] + parts[1]) == sorted(
        read_column(examples.read_blocks("train"), "search_id")
    )


def test_weighted_sample_keeps_explored_rows_and_estimates_totals(examples):
    blocks = list(examples.read_weighted_sample("train", 1500))
    weights, propensities = (
        np.array(read_column(blocks, n)) for n in ("sample_weight", "propensity")
    )
    assert weights[propensities < 0.5].tolist() == [1] * 600
    assert set(weights[propensities > 0.5]) == {4}
    assert weights.sum() == pytest.approx(6000, rel=0.06)


def test_list_days_gives_the_days_of_the_training_examples(examples):
    assert examples.list_days() == sorted(set(read_column(examples.read_blocks("train"), "day")))


def test_missing_file_raises_lake_error(tmp_path):
    examples = create_examples(tmp_path)
    next(Path(tmp_path).rglob("safro-*.parquet")).unlink()
    with pytest.raises(LakeStateError):
        list(examples.read_blocks("train"))


def test_format_1_examples_have_feedback_totals(format_1):
    lake = str(format_1 / "lake")
    examples = Examples(lake, Manifest.read(lake).tables["examples"])
    blocks = list(examples.read_blocks("train"))
    assert sum(map(len, blocks)) == examples.count_searches("train") > 0
    for block in blocks:
        clicks = np.where(block.positions > 0, block.feedback[..., 0], 0).sum(axis=1)
        np.testing.assert_allclose(block.feedback_totals[:, 0], clicks)
        assert np.isnan(block.feedback_totals[:, -1]).all()
        assert not block.is_ranker_logged.any()
