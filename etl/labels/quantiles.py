"""Exact quantiles of many overlapping slices of one array."""

import numpy as np


def compute_slice_quantiles(
    values: np.ndarray, start: np.ndarray, stop: np.ndarray, quantile: float
) -> np.ndarray:
    """Return the interpolated `quantile` [s] of each non-empty `values[start[i]:stop[i]]`."""
    position = quantile * (stop - start - 1)
    below, above = np.floor(position), np.ceil(position)
    both = np.concatenate([below, above]).astype(np.int64)
    low, high = np.split(_select_kth_smallest(values, np.tile(start, 2), np.tile(stop, 2), both), 2)
    return low + (position - below) * (high - low)


def _select_kth_smallest(
    values: np.ndarray, start: np.ndarray, stop: np.ndarray, k: np.ndarray
) -> np.ndarray:
    """Return each slice's `k`-th smallest value, from a wavelet matrix: one pass per rank bit.

    Sorting each slice instead would process every gap once per day of the baseline window.
    """
    order = np.argsort(values)
    ranks = np.empty(len(values), dtype=np.int32)
    ranks[order] = np.arange(len(values), dtype=np.int32)
    zeros_before = np.zeros(len(values) + 1, dtype=np.int32)
    for bit in reversed(range(len(values).bit_length())):
        is_zero = ranks & (1 << bit) == 0
        np.cumsum(is_zero, out=zeros_before[1:])
        at_start, at_stop, zeros = zeros_before[start], zeros_before[stop], zeros_before[-1]
        among_zeros = k < at_stop - at_start
        k = np.where(among_zeros, k, k - (at_stop - at_start))
        start = np.where(among_zeros, at_start, zeros + start - at_start)
        stop = np.where(among_zeros, at_stop, zeros + stop - at_stop)
        ranks = np.concatenate([ranks.compress(is_zero), ranks.compress(~is_zero)])
    return values[order[ranks[start]]]
