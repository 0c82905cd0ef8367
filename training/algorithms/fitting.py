"""The training loop that every network uses."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from training import distributed
from training.data.disk_cache import Batch, DiskCachedDataset
from training.distributed import DEVICE
from training.progress import track_loop

Curve = list[dict[str, float]]  # the metrics of each epoch, by name

_MIN_STEPS_PER_EPOCH = 60  # a small dataset gets small batches
_BATCH_SIZE_RANGE = (16, 512)
MAX_EPOCH_ROWS = 128_000  # the next epoch continues where such a one ended


def seed_generators(seed: int) -> np.random.Generator:
    """Make torch deterministic for `seed`, and return a NumPy generator with the same seed."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # rounding depends on the thread count, and more threads gain nothing
    return np.random.default_rng(seed)


def fit_parameters(
    optimizer: Optimizer,
    compute_losses: Callable[[Batch], Iterable[Tensor]],
    end_epoch: Callable[[], dict[str, float]],
    dataset: DiskCachedDataset,
    epoch_count: int,
    rng: np.random.Generator,
) -> Curve:
    """Take a step for each loss of each batch, and return the metrics of every epoch.

    `end_epoch` returns the validation metrics. The learning rate decays to 0 over the second
    half of training. Under torchrun every process takes the same number of steps, cycling over
    its shard, and its gradient is weighted by the shard's size.
    """
    row_count = count_rows(dataset)
    batch_size = int(np.clip(row_count // _MIN_STEPS_PER_EPOCH, *_BATCH_SIZE_RANGE))
    step_count = -(-min(row_count, MAX_EPOCH_ROWS) // (batch_size * distributed.get_world_size()))
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    batches, curve = _cycle_batches(dataset, batch_size, rng), []
    with track_loop(step_count * epoch_count, "batches") as progress:
        scheduler = LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / progress.total)))
        for epoch in range(1, epoch_count + 1):
            losses = []
            for batch in islice(batches, step_count):
                for loss in compute_losses(batch):
                    loss.backward()
                    distributed.all_reduce_gradients(parameters, dataset.row_count / row_count)
                    optimizer.step()
                    optimizer.zero_grad()
                    losses.append(loss.item())
                scheduler.step()
                progress.done += 1
            curve.append({"epoch": epoch, "train_loss": float(np.mean(losses)), **end_epoch()})
    return curve


def count_rows(dataset: DiskCachedDataset) -> int:
    """Return the number of rows in all processes' shards."""
    return int(distributed.all_reduce_sum(torch.tensor(dataset.row_count, device=DEVICE)))


@torch.no_grad()
def compute_mean(dataset: DiskCachedDataset, function: Callable[[Batch], Tensor]) -> Tensor:
    """Return the mean [...] over all processes' rows of `function`, which returns [b, ...]."""
    total = torch.stack([function(batch).sum(dim=0) for batch in dataset.iter_batches()]).sum(dim=0)
    return distributed.all_reduce_sum(total) / count_rows(dataset)


def _cycle_batches(
    dataset: DiskCachedDataset, batch_size: int, rng: np.random.Generator
) -> Iterator[Batch]:
    while True:
        yield from dataset.iter_batches(batch_size, rng)
