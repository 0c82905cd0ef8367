"""Whether a log's quick switches are failed searches, which the label counts as satisfied.

A reformulated search has failed, and one with no quick follow-up has mostly succeeded. Their
feedback and their shown scores differ, and a linear discriminant of those places the quick
switches on a scale from 0, like the latter, to 1, like the former.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from training.data.block import Block
from training.data.profile import SwitchSimilarity

_MIN_SEARCHES = 100  # of each behaviour


def estimate_switch_similarity(
    sample: Sequence[Block], scores: Iterable[np.ndarray]
) -> SwitchSimilarity | None:
    """Return the estimate from `sample` and its normalized `scores`, or None if it is too small."""
    features = np.concatenate([*map(_describe_searches, sample, scores, strict=True)])
    is_reformulated = np.concatenate([block.reformulated for block in sample])
    is_switch = np.concatenate([block.quick_switch for block in sample])
    groups = is_reformulated, is_switch, ~is_reformulated & ~is_switch
    counts = np.sum(groups, axis=1)
    if counts.min() < _MIN_SEARCHES:
        return None
    failed, switched, other = (features[group].mean(axis=0) for group in groups)
    direction = np.linalg.pinv(np.cov(features.T)) @ (failed - other)
    if (separation := (failed - other) @ direction) < 1e-9:
        return None
    return SwitchSimilarity(
        value=round((switched - other) @ direction / separation, 3),
        standard_error=round(np.sqrt((1 / counts[1] + 1 / counts[2]) / separation), 3),
    )


def _describe_searches(block: Block, scores: np.ndarray) -> np.ndarray:
    """Return [b, 2m]: whether each objective had feedback, and its discounted mean shown score."""
    discounts = (block.positions > 0) / np.log2(1 + block.positions.clip(min=1))
    discounts /= discounts.sum(axis=1, keepdims=True).clip(min=1e-9)
    return np.hstack([block.feedback_totals > 0, np.einsum("bn,bnm->bm", discounts, scores)])
