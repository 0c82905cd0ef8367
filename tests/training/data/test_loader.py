"""`training.create_data_loader` and `training.create_batch_reader`."""

import shutil
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import training
from safro.errors import InputError
from safro.lake.manifest import Manifest
from tests.support.manual import read_code_blocks
from tests.support.numbered_examples import OBJECTIVES, get_scores, write_numbered_examples
from training.data.examples import SPLITS, Examples

ROOT = Path(__file__).parents[3]
NUMBERS = list(range(6000))


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    write_numbered_examples(directory := tmp_path_factory.mktemp("numbered"))
    return directory


def read_numbers(batches):
    return [number for batch in batches for number in batch["bucket"].tolist()]


def test_batches_hold_each_search_with_padded_candidates(lake):
    loader = training.create_data_loader(lake, split="train", batch_size=256)
    batches = list(loader)
    assert loader.objectives == OBJECTIVES
    assert [len(batch["mask"]) for batch in batches] == [256] * 23 + [112]
    assert sorted(read_numbers(batches)) == NUMBERS
    batch = batches[0]
    assert all(isinstance(tensor, torch.Tensor) for tensor in batch.values())
    assert batch["satisfaction"].dtype == batch["scores"].dtype == torch.float32
    np.testing.assert_allclose(batch["satisfaction"], batch["bucket"] / 6000, rtol=1e-6)
    assert batch["history"].shape == (256, len(loader.history_features))
    assert (batch["history"] == batch["bucket"][:, None]).all()
    for number, scores, mask in zip(batch["bucket"], batch["scores"], batch["mask"], strict=True):
        np.testing.assert_array_equal(scores[mask], get_scores(number.item()))
    assert not batch["scores"][~batch["mask"]].any()
    assert torch.equal(batch["positions"] > 0, batch["mask"])
    assert torch.equal(batch["feedback"].isnan().all(dim=2), ~batch["mask"])
    assert len(batch["day"].unique()) == 3
    assert batch["day"].min() == (date(2026, 3, 1) - date(1970, 1, 1)).days


def test_order_depends_only_on_seed_and_epoch(lake):
    first, second, other = (training.create_data_loader(lake, seed=seed) for seed in (1, 1, 2))
    epochs = [read_numbers(first), read_numbers(first)]
    assert epochs[0] != epochs[1]
    assert epochs[0] != read_numbers(other)
    second.epoch = 1
    assert read_numbers(second) == epochs[1]
    assert read_numbers(training.create_data_loader(lake, shuffle=False)) == NUMBERS


@settings(max_examples=4)
@given(st.integers(2, 4), st.integers(50, 2000), st.booleans())
def test_shards_partition_the_split(lake, shard_count, batch_size, shuffle):
    numbers = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("training.data.loader._SHUFFLE_BUFFER_BYTES", 1 << 20)  # 1000 searches
        for index in range(shard_count):
            options = {"cur_shard": index, "shard_count": shard_count, "shuffle": shuffle}
            batches = list(training.create_data_loader(lake, "train", batch_size, **options))
            assert {len(batch["mask"]) for batch in batches[:-1]} <= {batch_size}
            numbers += read_numbers(batches)
    assert sorted(numbers) == NUMBERS


def test_loader_keeps_its_version_after_a_new_publication(tmp_path):
    write_numbered_examples(tmp_path, {date(2026, 3, 1): 10})
    loader = training.create_data_loader(tmp_path)
    write_numbered_examples(tmp_path, {date(2026, 3, 1): 30})
    assert len(read_numbers(loader)) == 10
    assert len(read_numbers(training.create_data_loader(tmp_path, version=loader.version))) == 10
    assert len(read_numbers(training.create_data_loader(f"file://{tmp_path}"))) == 30


def test_transform_spec_filters_rows_and_adds_tensors(lake):
    def add_length(rows):
        return rows.assign(length=rows["query"].str.len())[rows["bucket"] < 700]

    spec = training.import_petastorm().TransformSpec(add_length, [("length", np.int64, (), False)])
    [batch] = training.create_data_loader(lake, batch_size=1000, transform_spec=spec)
    assert sorted(batch["bucket"].tolist()) == NUMBERS[:700]
    assert batch["length"].tolist() == (batch["bucket"] % 7).tolist()


def test_batch_reader_takes_petastorm_options(lake):
    options = {"schema_fields": ["bucket", "scores"], "num_epochs": 2, "workers_count": 3}
    with training.create_batch_reader(lake, **options) as reader:
        assert isinstance(reader, training.import_petastorm().reader.Reader)
        batches = list(reader)
    assert sorted(read_numbers(batch._asdict() for batch in batches)) == sorted(2 * NUMBERS)
    np.testing.assert_array_equal(batches[0].scores[5], get_scores(batches[0].bucket[5]).ravel())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "valid"}, "split must be one of"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"cur_shard": 0}, "Pass both cur_shard and shard_count"),
        ({"cur_shard": 2, "shard_count": 2}, "cur_shard < shard_count"),
        ({"cur_shard": 0, "shard_count": 99}, "each of the 99 readers needs one"),
        ({"version": 1}, "published 0, not 1"),
    ],
)
def test_invalid_arguments_raise_input_error(lake, options, message):
    with pytest.raises(InputError, match=message):
        list(training.create_data_loader(lake, **options))


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (Manifest(), "no examples yet"),
        (Manifest(tables={"examples": 0}, expired={0: "vacuumed"}), "is gone: vacuumed"),
    ],
)
def test_absent_examples_raise_input_error(tmp_path, manifest, message):
    manifest.write(str(tmp_path))
    with pytest.raises(InputError, match=message):
        training.create_data_loader(tmp_path)


def test_loader_reads_a_format_1_lake_at_a_path_with_url_syntax(format_1):
    lake = (format_1 / "lake").rename(format_1 / "a #1?b")
    examples = Examples(str(lake), 0)
    for split in SPLITS:
        batches = list(training.create_data_loader(lake, split))
        assert sum(len(batch["satisfaction"]) for batch in batches) == examples.count_searches(
            split
        )
        assert batches[0]["scores"].shape[2] == batches[0]["feedback_totals"].shape[1] == 4


@pytest.mark.parametrize("archive", ["format_1", "format_2"])
def test_own_models_page_runs(tmp_path, monkeypatch, archive):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / f"{archive}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    blocks = read_code_blocks("architecture.md", "python", "Train your own model")
    exec(blocks[0], names := {})
    assert names["losses"][-1] < names["losses"][0]
    exec("\n".join(blocks[1:]), names)


def test_import_is_lazy_and_an_unfinished_epoch_exits_cleanly(lake):
    program = (
        "import sys, training; assert not {'torch', 'numpy', 'petastorm'} & set(sys.modules)\n"
        "import training.data.loader; training.data.loader._SHUFFLE_BUFFER_BYTES = 1\n"
        "batches = iter(training.create_data_loader(sys.argv[1])); next(batches)\n"
    )
    result = subprocess.run([sys.executable, "-c", program, lake], capture_output=True, cwd=ROOT)
    assert (result.returncode, result.stderr) == (0, b"")
