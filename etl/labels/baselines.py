"""The baseline: a quantile of a user's earlier gaps, or a fallback if there are too few gaps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from etl.days import SECOND_US
from etl.labels.quantiles import compute_slice_quantiles
from etl.settings import LabelSettings

# A user-day key is user * DAYS_PER_USER + day number, which sorts by user and then by day.
DAYS_PER_USER = 1 << 32


class BaselineHistogram(NamedTuple):
    """How many users of one day have each baseline, rounded to seconds."""

    seconds: np.ndarray
    user_counts: np.ndarray


def compute_user_baselines(
    user_days: np.ndarray, times_us: np.ndarray, target_days: np.ndarray, settings: LabelSettings
) -> np.ndarray:
    """Return the baseline in seconds [t] for each user-day key in `target_days` [t].

    `user_days` [n] and `times_us` [n] describe searches, ordered by user and time. The result is
    NaN where the window before the day has fewer than `settings.baseline_min_gaps` gaps.
    """
    start = np.searchsorted(user_days, target_days - settings.baseline_days)
    stop = np.searchsorted(user_days, target_days) - 1  # the last search's gap leaves the window
    has_enough = stop - start >= settings.baseline_min_gaps
    quantiles = compute_slice_quantiles(
        np.diff(times_us), start[has_enough], stop[has_enough], settings.quantile
    )
    baselines = np.full(len(target_days), np.nan)
    baselines[has_enough] = np.round(quantiles) / SECOND_US
    return baselines


def build_baseline_histogram(user_baselines: np.ndarray) -> BaselineHistogram:
    """Return the histogram of one baseline per user [u], ignoring NaN. Halves round up."""
    rounded = np.floor(user_baselines[~np.isnan(user_baselines)] + 0.5).astype(np.int32)
    seconds, user_counts = np.unique(rounded, return_counts=True)
    return BaselineHistogram(seconds, user_counts.astype(np.int32))


def compute_population_baseline(
    histograms: Sequence[BaselineHistogram], settings: LabelSettings
) -> float:
    """Return the median of one day's `histograms`; NaN below `settings.baseline_min_users`."""
    if sum(int(part.user_counts.sum()) for part in histograms) < settings.baseline_min_users:
        return np.nan
    seconds, user_counts = map(np.concatenate, zip(*histograms, strict=True))
    return float(np.median(np.repeat(seconds, user_counts)))


def select_baselines(
    user_baselines: np.ndarray, population_baselines: np.ndarray | float, settings: LabelSettings
) -> np.ndarray:
    """Return `baseline_s` [n]: the user's, else the population's, else the default, floored."""
    baselines = np.where(np.isnan(user_baselines), population_baselines, user_baselines)
    baselines = np.where(np.isnan(baselines), settings.baseline_default_s, baselines)
    return np.maximum(baselines, settings.baseline_floor_s)
