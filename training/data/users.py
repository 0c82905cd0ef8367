"""Sampling whole users, for computations that need a user's searches together."""

import zlib
from collections.abc import Iterator

import numpy as np

from training import distributed
from training.data.examples import Block, Examples, Split


def sample_users(examples: Examples, split: Split, search_count: int) -> Iterator[Block]:
    """Yield about `search_count` searches of whole users, divided among the processes."""
    share = min(1, search_count / examples.count_searches(split)) / distributed.get_world_size()
    for block in examples.read_blocks(split):
        keep = hash_block_users(block) / 2**32 // share == distributed.get_rank()
        if keep.any():
            yield block.filter_rows(keep)


def hash_block_users(block: Block) -> np.ndarray:
    """Return a hash of each row's user id, int64 [b], uniform in [0, 2**32)."""
    # CRCs of sequential ids are not uniform, so Knuth's multiplicative hash mixes them.
    checksums = np.array([zlib.crc32(user.encode()) for user in block.user_id], np.uint32)
    return (checksums * np.uint32(2_654_435_761)).astype(np.int64)
