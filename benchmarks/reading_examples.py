"""`create_data_loader` against Petastorm's `DataLoader` on plain list columns."""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import training
from benchmarks.simulated_lake import create_labelled_lake
from etl.tables.lake import Lake
from safro.lake.delta_files import DataFile
from safro_pipeline.context import StepContext
from safro_pipeline.steps.examples import publish_examples
from training.data.example_file import ExampleFile
from training.data.petastorm_adapter import make_batch_reader

# `DataLoader` gets only these. SaFRO's loader also yields the other numeric columns.
COLUMNS = ("scores", "feedback", "positions", "history", "weights", "propensity", "satisfaction")
BATCH_SIZE, ROUND_COUNT = 512, 5

Batches = Iterator[dict[str, torch.Tensor]]


def main(location: str | None = None) -> None:
    lake = Lake(location or create_labelled_lake(100_000))
    with (step_context := StepContext(lake)).lock_lake():
        publish_examples(step_context)
    loader = training.create_data_loader(lake.location, batch_size=BATCH_SIZE, shuffle=False)
    row_count = sum(len(batch["mask"]) for batch in loader)
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "plain.parquet"))
        _write_plain_file(list(loader), path)
        readers = (lambda: iter(loader), lambda: _read_data_loader(path, row_count))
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


def _read_data_loader(path: str, row_count: int) -> Batches:
    files = [ExampleFile(DataFile(path, {}, row_count, 0), row_count)]
    options = {"schema_fields": COLUMNS, "workers_count": 1, "shuffle_row_groups": False}
    reader = make_batch_reader(files, **options)
    from petastorm.pytorch import DataLoader  # the adapter must import Petastorm first

    with DataLoader(reader, batch_size=BATCH_SIZE) as loader:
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
