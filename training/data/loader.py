"""The published examples as input for the user's own model. See docs/architecture.md."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from safro.errors import InputError, LakeStateError
from safro.lake import storage
from safro.lake.manifest import Manifest
from training.data.block import Rows, buffer_rows, concatenate_rows, select_rows, stack_candidates
from training.data.examples import SPLITS, Examples, Split, estimate_bytes

_SHUFFLE_BUFFER_BYTES = 128 << 20  # several row groups, each of which has one day's searches
# The text columns yield no tensor, so they are read only for a `transform_spec`.
_NUMERIC_COLUMNS = r"(?!(search_id|user_id|query|context|item_ids|model)$).*"


class ExampleLoader:
    """An iterable of batches. Each iteration is one epoch, and advances `epoch`.

    `version` is the Delta version that every epoch reads. `objectives` and `history_features` name
    the last axis of `scores` and of `history`.
    """

    def __init__(
        self,
        examples: Examples,
        split: Split,
        batch_size: int,
        seed: int | None,
        reader_options: dict[str, Any],
    ) -> None:
        """A `seed` of None keeps the stored order."""
        self._examples, self._split, self._batch_size = examples, split, batch_size
        self._seed, self._reader_options = seed, reader_options
        self.version, self.epoch = examples.version, 0
        self.objectives = examples.layout.objectives
        self.history_features = examples.layout.history_features

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        rng = None if self._seed is None else np.random.default_rng([self._seed, self.epoch])
        self.epoch += 1
        return map(_convert_to_tensors, self._iter_batches(rng))

    def _iter_batches(self, rng: np.random.Generator | None) -> Iterator[Rows]:
        row_groups = self._examples.read_rows(
            self._split,
            shuffle_row_groups=rng is not None,
            seed=None if rng is None else int(rng.integers(2**32)),
            **self._reader_options,
        )
        remainder: list[Rows] = []
        for buffered in buffer_rows(row_groups, estimate_bytes, _SHUFFLE_BUFFER_BYTES):
            rows = concatenate_rows([*remainder, buffered])
            count, size = len(rows["candidates"]), self._batch_size
            order = np.arange(count) if rng is None else rng.permutation(count)
            *batches, rest = np.split(order, range(size, count, size))
            yield from (select_rows(rows, indices) for indices in batches)
            remainder = [select_rows(rows, rest)]
        yield from remainder


def create_data_loader(
    lake: str | os.PathLike[str],
    split: Split = "train",
    batch_size: int = 256,
    *,
    version: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    cur_shard: int | None = None,
    shard_count: int | None = None,
    transform_spec: Any = None,
) -> ExampleLoader:
    """Return an iterable of dicts of tensors, with every search of `split` once an epoch.

    Args:
        lake: The lake's path or URI.
        split: "train", "validation" or "test".
        batch_size: The searches in each batch but an epoch's last.
        version: The Delta version of `examples`. By default, the one that is published now.
        shuffle: Whether to shuffle the row groups, and the rows of several of them.
        seed: With the number of the epoch, it determines the order.
        cur_shard: The index of this process, which reads only its share of the row groups.
        shard_count: The number of processes.
        transform_spec: A `petastorm.TransformSpec`, whose numeric fields also become tensors.
    """
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    _check_selection(split, cur_shard, shard_count)
    examples = _open_examples(lake, version)
    options = {"cur_shard": cur_shard, "shard_count": shard_count, "transform_spec": transform_spec}
    options["schema_fields"] = None if transform_spec else [_NUMERIC_COLUMNS]
    return ExampleLoader(examples, split, batch_size, seed if shuffle else None, options)


def create_batch_reader(
    lake: str | os.PathLike[str],
    split: Split = "train",
    *,
    version: int | None = None,
    **options: Any,
) -> Any:
    """Return a Petastorm Reader of `split`. `options` are those of `make_batch_reader`."""
    _check_selection(split, options.get("cur_shard"), options.get("shard_count"))
    if options.get("reader_pool_type") == "process":
        raise InputError('reader_pool_type="process" is not supported; use "thread".')
    return _open_examples(lake, version).create_reader(split, **options)


def _check_selection(split: str, cur_shard: int | None, shard_count: int | None) -> None:
    if split not in SPLITS:
        raise InputError(f"split must be one of {list(SPLITS)}, not {split!r}.")
    if (cur_shard, shard_count) != (None, None) and cur_shard not in range(shard_count or 0):
        raise InputError(
            f"Pass both cur_shard and shard_count, with 0 <= cur_shard < shard_count; got "
            f"{cur_shard} and {shard_count}."
        )


def _open_examples(lake: str | os.PathLike[str], version: int | None) -> Examples:
    manifest = Manifest.read(lake := storage.resolve_location(lake))
    if (published := manifest.tables.get("examples")) is None:
        raise LakeStateError(f"The lake at {lake} has no examples yet. `safro train` builds them.")
    version = published if version is None else version
    if not 0 <= version <= published:
        raise InputError(f"version must be from 0 to the published {published}, not {version}.")
    if reason := manifest.expired.get(version):
        raise LakeStateError(f"Version {version} of the examples is gone: {reason}")
    return Examples(lake, version)


def _convert_to_tensors(rows: Rows) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, values in stack_candidates(rows).items():
        if values.dtype.kind == "M":
            values = values.astype("M8[D]" if name == "day" else "M8[us]").astype(np.int64)
        elif values.dtype == np.float64:
            values = values.astype(np.float32)
        if values.dtype != object:
            tensors[name] = torch.from_numpy(values)
    return tensors
