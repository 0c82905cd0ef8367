"""The replay test: whether a fusion formula and the logged weights give the logged order."""

from typing import NamedTuple

import numpy as np

from safro.fusion import compute_fused_scores

# Logs round their scores, so fused scores count as tied within this share of their terms' size.
_RELATIVE_TOLERANCE = 1e-3


class ReplayResult(NamedTuple):
    """One value per request."""

    is_testable: np.ndarray  # bool [b]: known weights, 2 or more candidates, at least 1 shown
    is_replayed: np.ndarray  # bool [b]: testable, and no compared result is out of order
    agreement: np.ndarray  # float [b]: the share of compared results that are in order


def replay_orders(
    terms: np.ndarray, weights: np.ndarray, positions: np.ndarray, depth: int = 10
) -> ReplayResult:
    """Return how well the fused scores reproduce the first `depth` shown results of each request.

    A result is in order if no candidate that was shown below it, or not shown, has a higher fused
    score. Only the relative order counts, so the gap that a pinned slot leaves has no effect.

    Args:
        terms: [b, n, m], from `Fusion.compute_terms`.
        weights: [b, m], NaN where they are unknown.
        positions: [b, n]; 1 is the top, and 0 is not shown.
        depth: The number of shown results to compare.
    """
    order = np.where(positions > 0, positions, np.inf).argsort(axis=1, kind="stable")
    known_weights = np.nan_to_num(weights)
    fused = np.take_along_axis(compute_fused_scores(terms, known_weights), order, axis=1)
    magnitudes = np.abs(np.where(np.isfinite(terms), terms, 0) * known_weights[:, None]).sum(axis=2)
    tolerance = _RELATIVE_TOLERANCE * np.take_along_axis(magnitudes, order, axis=1)[:, :-1]
    best_below = np.maximum.accumulate(fused[:, :0:-1], axis=1)[:, ::-1]
    shown_counts = np.minimum((positions > 0).sum(axis=1, keepdims=True), depth)
    is_compared = np.arange(positions.shape[1] - 1) < shown_counts
    compared_counts = is_compared.sum(axis=1)
    in_order_counts = (is_compared & (fused[:, :-1] + tolerance >= best_below)).sum(axis=1)
    is_testable = (compared_counts > 0) & np.isfinite(weights).all(axis=1)
    return ReplayResult(
        is_testable=is_testable,
        is_replayed=is_testable & (in_order_counts == compared_counts),
        agreement=in_order_counts / np.maximum(compared_counts, 1),
    )
