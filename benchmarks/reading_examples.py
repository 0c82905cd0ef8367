"""Examples into torch: SaFRO's reader against Petastorm's `DataLoader` on plain list columns."""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pyarrow.fs import LocalFileSystem

from benchmarks.simulated_lake import create_labelled_lake
from etl.tables.lake import Lake
from safro_pipeline.steps.examples import publish_examples
from training.data.examples import Examples
from training.data.petastorm_adapter import create_batch_reader, list_row_groups

# `DataLoader` rejects text, so it gets only these. SaFRO's reader also decodes the text columns.
COLUMNS = ("scores", "feedback", "positions", "history", "weights", "propensity", "satisfaction")
ROUND_COUNT = 5

Batches = Iterator[dict[str, torch.Tensor]]


def main(location: str | None = None) -> None:
    lake = Lake(location or create_labelled_lake(100_000))
    with lake.open_writer() as writer:
        publish_examples(writer, {})
    examples = Examples(lake.location, lake.read_manifest().tables["examples"])
    row_count = examples.count_searches("train")
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "plain.parquet"))
        _write_plain_file(list(_read_blocks(examples)), path)
        readers = (lambda: _read_blocks(examples), lambda: _read_data_loader(path, row_count))
        for name in COLUMNS:
            np.testing.assert_array_equal(
                *(torch.cat([batch[name].flatten() for batch in read()]) for read in readers)
            )
        seconds = [[_measure_cpu_seconds(read()) for read in readers] for _ in range(ROUND_COUNT)]
    rate, baseline_rate = row_count / np.median(seconds, axis=0)
    print(
        f"against DataLoader: {rate / baseline_rate:.1f}x "
        f"({rate:,.0f} and {baseline_rate:,.0f} rows per CPU second)"
    )


def _read_blocks(examples: Examples) -> Batches:
    for block in examples.read_blocks("train"):
        yield {name: torch.from_numpy(getattr(block, name)) for name in COLUMNS}


def _read_data_loader(path: str, row_count: int) -> Batches:
    reader = create_batch_reader(list_row_groups(LocalFileSystem(), {path: row_count}))
    from petastorm.pytorch import DataLoader  # the adapter must import Petastorm first

    with DataLoader(reader, batch_size=512) as loader:
        yield from loader


def _write_plain_file(batches: list[dict[str, torch.Tensor]], path: str) -> None:
    tensors = {name: torch.cat([batch[name] for batch in batches]) for name in COLUMNS}
    columns = {
        name: list(tensor.flatten(1).numpy()) if tensor.ndim > 1 else tensor.numpy()
        for name, tensor in tensors.items()
    }
    pq.write_table(pa.table(columns), path, row_group_size=10_000)


def _measure_cpu_seconds(batches: Batches) -> float:
    start = time.process_time()
    for _ in batches:
        pass
    return time.process_time() - start


if __name__ == "__main__":
    main(*sys.argv[1:])
