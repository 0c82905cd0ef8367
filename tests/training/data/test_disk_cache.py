import tempfile

import numpy as np
import torch

from training.data.disk_cache import DiskCachedDataset


def test_each_epoch_has_every_row_once_and_the_cache_has_no_file_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    parts = np.array_split(np.arange(100_000), 9)
    dataset = DiskCachedDataset({"index": part, "double": 2.0 * part} for part in parts)
    assert list(tmp_path.iterdir()) == []
    shuffled = dataset.iter_batches(500, np.random.default_rng(0))
    first_batch = next(shuffled)
    in_order = torch.cat([batch["index"] for batch in dataset.iter_batches()])
    batches = [first_batch, *shuffled]
    assert in_order.tolist() == list(range(dataset.row_count)) == list(range(100_000))
    assert all(torch.equal(b["double"], 2.0 * b["index"].double()) for b in batches)
    indices = torch.cat([batch["index"] for batch in batches]).tolist()
    assert sorted(indices) == in_order.tolist() != indices
