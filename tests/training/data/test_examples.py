from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from safro.errors import CorruptFileError, LakeStateError
from safro.lake.manifest import Manifest
from tests.support.numbered_examples import ROW_COUNTS, write_numbered_examples
from training.data.examples import Examples


def create_examples(lake):
    write_numbered_examples(lake)
    return Examples(str(lake), 0)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return create_examples(tmp_path_factory.mktemp("lake"))


def read_column(blocks, name):
    return [value for block in blocks for value in getattr(block, name).tolist()]


def test_read_blocks_yields_every_row_once_in_a_deterministic_order(examples, tmp_path):
    search_ids = read_column(examples.read_blocks("train"), "search_id")
    assert len(set(search_ids)) == len(search_ids) == examples.count_searches("train") == 6000
    assert read_column(create_examples(tmp_path).read_blocks("train"), "search_id") == search_ids
    assert list(examples.read_blocks("test")) == []


def test_limit_samples_each_day_in_proportion(examples):
    days = Counter(read_column(examples.read_blocks("train", 600), "day"))
    assert days == {day: count // 10 for day, count in ROW_COUNTS.items()}


def test_processes_get_disjoint_rows(examples):
    parts = [
        read_column(examples.read_blocks("train", cur_shard=i, shard_count=2), "search_id")
        for i in (0, 1)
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
    assert examples.list_days() == list(ROW_COUNTS)


def test_missing_file_raises_lake_error(tmp_path):
    examples = create_examples(tmp_path)
    next(Path(tmp_path).rglob("*/shard=*/*.parquet")).unlink()
    with pytest.raises(LakeStateError):
        list(examples.read_blocks("train"))


def test_file_with_unexpected_row_count_raises_corrupt_file_error(tmp_path):
    examples = create_examples(tmp_path)
    path = next(Path(tmp_path).rglob("*/shard=*/*.parquet"))
    pq.write_table(pq.ParquetFile(path).read().slice(1), path)
    with pytest.raises(CorruptFileError, match="its Delta log says"):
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
