"""The satisfaction formula. All arrays have shape [n], and NaN stands for null."""

import numpy as np

from etl.settings import LabelSettings


def compute_gap_term(gap_s: np.ndarray, baseline_s: np.ndarray, temperature: float) -> np.ndarray:
    """Return exp(-gap_s / baseline_s / temperature), and 0 where there is no next search."""
    return np.nan_to_num(np.exp(-gap_s / baseline_s / temperature))


def compute_satisfaction(
    gap_s: np.ndarray,
    baseline_s: np.ndarray,
    reformulated: np.ndarray,
    quick_switch: np.ndarray,
    retained: np.ndarray,
    settings: LabelSettings,
) -> np.ndarray:
    """Return (1 - reformulated) * (alpha * gap term + (1 - alpha) * retained).

    The result is NaN wherever `retained` is.
    """
    failed = reformulated if settings.quick_switch_satisfies else reformulated | quick_switch
    gap_term = compute_gap_term(gap_s, baseline_s, settings.temperature)
    return ~failed * (settings.alpha * gap_term + (1 - settings.alpha) * retained)
