"""Device selection, and the collective operations used under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

_HAS_GPU = torch.cuda.is_available()
DEVICE = (
    torch.device("cuda", int(os.getenv("LOCAL_RANK", "0"))) if _HAS_GPU else torch.device("cpu")
)


@contextmanager
def open_process_group() -> Iterator[None]:
    """Join the process group that torchrun describes, for the duration of the context."""
    backend, device = ("nccl", DEVICE) if _HAS_GPU else ("gloo", None)
    distributed.init_process_group(backend, device_id=device)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def get_rank() -> int:
    """Return this process's rank, or 0 outside a process group."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of processes, or 1 outside a process group."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum `values` over all processes in place and return it. Every process must call this."""
    if distributed.is_initialized():
        distributed.all_reduce(values)
    return values


def all_reduce_gradients(parameters: list[Tensor], row_share: float) -> None:
    """Replace each gradient by its mean over processes, weighted by their `row_share`."""
    if not distributed.is_initialized():
        return
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    flattened = torch.cat([gradient.flatten() for gradient in gradients])
    parts = all_reduce_sum(row_share * flattened).split([g.numel() for g in gradients])
    for gradient, part in zip(gradients, parts, strict=True):
        gradient.copy_(part.view_as(gradient))
