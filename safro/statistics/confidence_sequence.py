"""A confidence sequence: intervals that all cover at once, so they may be read every day."""

import numpy as np
from scipy.special import ndtr

# The mixture's precision. It makes the 95% interval narrowest at 14 days.
_MIXTURE_PRECISION_DAYS = 1.7
# The one-sided tail at each of four equally spaced looks, z = 2.2. Pocock's 2.07 would spend the
# whole 5%, and this leaves the rest for confidence sequences that are read on the other days.
PLANNED_TAIL = 0.014


def compute_tail_probabilities(look_count: int, alpha: float) -> np.ndarray:
    """Return the one-sided tail probability [looks] at which to cut each daily look's interval.

    This is Robbins' normal mixture boundary. With t = days / precision, a Brownian
    motion's z score ever exceeds sqrt((1 + 1/t) * log((1 + t) / alpha**2)) in absolute value
    with probability at most `alpha`. The same users recur from day to day, which makes successive
    looks more correlated than a Brownian motion's, and the boundary conservative.
    """
    time = np.arange(1, look_count + 1) / _MIXTURE_PRECISION_DAYS
    return ndtr(-np.sqrt((1 + 1 / time) * np.log((1 + time) / alpha**2)))
