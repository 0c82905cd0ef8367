"""The task kernels that reduce a partition of users to the study's sums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks, mark_run_starts, sort_by_group, to_integers
from etl.jobs.study.cohort import Cohort
from etl.jobs.study.regression import build_controls
from etl.jobs.user_sums.sources import USER_KEY
from etl.labels.baselines import (
    DAYS_PER_USER,
    BaselineHistogram,
    build_baseline_histogram,
    compute_user_baselines,
    select_baselines,
)
from etl.labels.satisfaction import compute_gap_term, compute_satisfaction
from etl.settings import LabelSettings
from safro.statistics.intervals import BUCKETS

LABEL_COLUMNS = (
    *("user_id", "ts", "day", "gap_s", "baseline_s"),
    *("reformulated", "quick_switch", "retained", "automated"),
)
GAP_BINS = {"< 1 min": 60, "< 10 min": 600, "< 1 h": 3600, "< 1 day": 86_400}
GAP_NAMES = (*GAP_BINS, "longer", "none")
BEHAVIOURS = tuple(
    f"{click}, {follow_up}"
    for click in ("no click", "a click")
    for follow_up in ("no quick follow-up", "then a reformulation", "then a quick unrelated query")
)


class StudySums(NamedTuple):
    """Sums over the cohort's searches. Those of several partitions add up field by field."""

    user_count: int
    grams: np.ndarray  # [BUCKETS, w, w] over user-days; see `regression`
    term_grams: np.ndarray  # [definitions, 4, 4] of (1, label, gap term, retained) over searches
    groups: np.ndarray  # [retained or lost, gaps, BUCKETS, (1, reformulated, quick switch, label)]
    behaviours: np.ndarray  # [BEHAVIOURS, BUCKETS, (1, label, outcome)]


class _CohortSearches:
    """A partition's searches in order, and those of them that the study includes."""

    def __init__(self, labels: pa.Table, cohort: Cohort) -> None:
        self._user_ids = combine_chunks(labels["user_id"]).unique()
        users, times_us = self.find_users(labels), to_integers(labels["ts"])
        order = sort_by_group(users, times_us)
        labels, self.users, self.times_us = labels.take(order), users[order], times_us[order]
        self.days = to_integers(labels["day"])
        self.keys = self.users * DAYS_PER_USER + self.days
        is_usable = labels["retained"].is_valid().to_numpy() & ~labels["automated"].to_numpy()
        self.is_included = is_usable & cohort.mark_included(self.days)
        self.included = labels.filter(self.is_included)
        is_day_start = mark_run_starts(self.keys[self.is_included])
        self.day_starts = np.flatnonzero(is_day_start)  # [user-days], into `included`
        self.day_indices = np.cumsum(is_day_start) - 1  # [included], into the user-days
        self.day_keys = self.keys[self.is_included][self.day_starts]
        self.day_numbers = self.day_keys % DAYS_PER_USER

    def find_users(self, rows: pa.Table) -> np.ndarray:
        """Return each row's user index [n], or -1 for a user with no search."""
        indices = pc.index_in(rows["user_id"], self._user_ids)
        return indices.fill_null(-1).to_numpy().astype(np.int64)

    def compute_baselines(self, settings: LabelSettings) -> np.ndarray:
        """Return each included user-day's own baseline, or NaN."""
        return compute_user_baselines(self.keys, self.times_us, self.day_keys, settings)


@dataclass(frozen=True)
class StudyKernel:
    """`definitions[0]` is the lake's own label. The others each change one setting."""

    cohort: Cohort
    definitions: Sequence[LabelSettings]
    click_objective: str

    @property
    def other_quantiles(self) -> list[LabelSettings]:
        """The definitions whose baselines differ from the stored ones."""
        return [each for each in self.definitions if each.quantile != self.definitions[0].quantile]

    def count_baselines(
        self, tables: Mapping[str, pa.Table]
    ) -> dict[tuple[float, int], BaselineHistogram]:
        """Return the histogram of users' own baselines, by quantile and day number."""
        searches = _CohortSearches(tables["labels"], self.cohort)
        return {
            (settings.quantile, day): build_baseline_histogram(own[searches.day_numbers == day])
            for settings in self.other_quantiles
            for own in [searches.compute_baselines(settings)]
            for day in np.unique(searches.day_numbers).tolist()
        }

    def sum_partition(
        self, populations: Mapping[tuple[float, int], float], tables: Mapping[str, pa.Table]
    ) -> StudySums | None:
        """Return the partition's sums, or None if the cohort has none of its searches.

        `populations` holds the population baseline of each key of `count_baselines`.
        """
        if not tables["labels"].num_rows:
            return None
        searches = _CohortSearches(tables["labels"], self.cohort)
        if not (rows := searches.included):
            return None
        gap_s, reformulated, quick_switch, retained = (
            rows[name].to_numpy() for name in ("gap_s", "reformulated", "quick_switch", "retained")
        )
        labels, term_grams = [], []
        for settings in self.definitions:
            baseline_s = self._get_baselines(searches, settings, populations)
            label = compute_satisfaction(
                gap_s, baseline_s, reformulated, quick_switch, retained, settings
            )
            gap_term = compute_gap_term(gap_s, baseline_s, settings.temperature)
            terms = np.column_stack([np.ones(len(rows)), label, gap_term, retained])
            labels.append(label)
            term_grams.append(terms.T @ terms)

        buckets = rows[USER_KEY].to_numpy() % BUCKETS
        design = self._build_design(searches, tables["activity"], np.column_stack(labels))
        grams = np.zeros((BUCKETS, design.shape[1], design.shape[1]))
        for bucket in np.unique(day_buckets := buckets[searches.day_starts]):
            bucket_rows = design[day_buckets == bucket]
            grams[bucket] = bucket_rows.T @ bucket_rows

        outcome = design[searches.day_indices, -1]
        gap_bins = np.digitize(gap_s, list(GAP_BINS.values())) + np.isnan(gap_s)
        clicks = tables["amounts"].filter(pc.field("objective") == self.click_objective)
        has_click = _mark_clicked(searches, clicks)
        behaviours = 3 * has_click + reformulated + 2 * quick_switch
        return StudySums(
            user_count=len(np.unique(searches.day_keys // DAYS_PER_USER)),
            grams=grams,
            term_grams=np.array(term_grams),
            groups=_sum_cells(
                (outcome == 0, gap_bins, buckets),
                (2, len(GAP_NAMES), BUCKETS),
                (reformulated, quick_switch, labels[0]),
            ),
            behaviours=_sum_cells(
                (behaviours, buckets), (len(BEHAVIOURS), BUCKETS), (labels[0], outcome)
            ),
        )

    def _get_baselines(
        self,
        searches: _CohortSearches,
        settings: LabelSettings,
        populations: Mapping[tuple[float, int], float],
    ) -> np.ndarray:
        if settings not in self.other_quantiles:
            return searches.included["baseline_s"].to_numpy()
        days, day_indices = np.unique(searches.day_numbers, return_inverse=True)
        population = np.array([populations[settings.quantile, day] for day in days.tolist()])
        own = searches.compute_baselines(settings)
        return select_baselines(own, population[day_indices], settings)[searches.day_indices]

    def _build_design(
        self, searches: _CohortSearches, activity: pa.Table, labels: np.ndarray
    ) -> np.ndarray:
        """Return [user-days, w]: the controls, each definition's mean label, and the outcome."""
        cohort, days, starts = self.cohort, searches.day_numbers, searches.day_starts
        search_keys = active_keys = searches.keys[np.isin(searches.days, cohort.valid_days)]
        if activity.num_rows:
            activity_days = to_integers(activity["day"])
            keys = searches.find_users(activity) * DAYS_PER_USER + activity_days
            active_keys = np.append(search_keys, keys[np.isin(activity_days, cohort.valid_days)])
        active_days, search_counts = (
            {span: cohort.count_in_span(keys, searches.day_keys, span) for span in cohort.spans}
            for keys in (np.unique(active_keys), search_keys)
        )
        retained = searches.included["retained"].to_numpy()[starts]
        return np.column_stack(
            [
                build_controls(days, active_days, search_counts, retained, cohort),
                np.add.reduceat(labels, starts) / np.diff(starts, append=len(labels))[:, None],
                active_days["outcome"] / cohort.count_in_span(cohort.valid_days, days, "outcome"),
            ]
        )


def _mark_clicked(searches: _CohortSearches, clicks: pa.Table) -> np.ndarray:
    """Return bool [included]: whether a request from this search until the next has a click."""
    has_click = np.zeros(len(searches.users), bool)
    if clicks.num_rows:
        users = searches.find_users(clicks)
        times = np.concatenate([searches.times_us, to_integers(clicks["ts"])])
        keys = np.append(searches.users, users) * len(times) + np.unique_inverse(times)[1]
        search_keys, click_keys = np.split(keys, [len(has_click)])
        indices = np.searchsorted(search_keys, click_keys, side="right") - 1
        has_click[indices[(indices >= 0) & (searches.users[indices] == users)]] = True
    return has_click[searches.is_included]


def _sum_cells(
    indices: Sequence[np.ndarray], shape: tuple[int, ...], values: Sequence[np.ndarray]
) -> np.ndarray:
    """Return [*shape, 1 + len(values)]: the row count and the sum of each of `values` per cell."""
    cells = np.ravel_multi_index(tuple(indices), shape)
    sums = [np.bincount(cells, weights, np.prod(shape)) for weights in (None, *values)]
    return np.stack(sums, axis=-1).reshape(*shape, -1)
