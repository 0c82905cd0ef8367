"""Pools: sets of actions that stand in for a policy's own choice, which is rarely logged.

Pool 0 is the policy's own weights. Pool 1 is the action whose list is most similar to the
policy's, with all that tie, and so every action that gives the same list. Each later pool adds
less similar actions. A pool is evaluated as the policy that picks uniformly among its members.
"""

import numpy as np

from training.context import compute_discounts

POOL_SHARES = np.array([0, 0, 1 / 28, 1 / 14, 1 / 7, 1 / 4])  # of the actions, by pool
POOL_COUNT = len(POOL_SHARES)


def compute_list_similarity(own_list: np.ndarray, lists: np.ndarray) -> np.ndarray:
    """Return the position-discounted overlap [b, a], from 0 to 1, of `lists` [b, a, k] with
    `own_list` [b, k]."""
    row_count, depth = own_list.shape
    discounts = compute_discounts(depth) / compute_discounts(depth).sum()
    candidate_count = max(own_list.max(), lists.max()) + 1
    own_discounts = np.zeros((row_count, candidate_count), np.float32)
    np.put_along_axis(own_discounts, own_list, discounts, axis=1)
    listed = own_discounts.take(lists + candidate_count * np.arange(row_count)[:, None, None])
    return (np.minimum(listed, discounts, out=listed) @ np.ones(depth, np.float32)).round(5)


def find_pool_members(similarity: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
    """Return whether each action is in each pool from 1 on: bool [b, POOL_COUNT - 1, a].

    `similarity` and `is_allowed` are [b, a]. Every row must allow at least one action.
    """
    similarity = np.where(is_allowed, similarity, -np.inf)
    sizes = np.maximum(np.round(POOL_SHARES[1:] * similarity.shape[1]).astype(int), 1)
    thresholds = np.sort(similarity, axis=1)[:, -sizes]
    return (similarity[:, None] >= thresholds[..., None]) & is_allowed[:, None]


def describe_pool(pool: int) -> str:
    """Return a pool's name for the run's record."""
    if pool < 2:
        return ("its own weights", "the actions with its list, or the nearest one")[pool]
    return f"the {POOL_SHARES[pool]:.0%} of actions whose lists are nearest"
