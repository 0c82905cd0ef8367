"""Readiness: whether a log can be trained on, measured on a bounded sample of its events."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import to_integers
from etl.feedback.join import list_feedback_names
from etl.jobs.examples.candidate_feedback import count_logged_amounts
from etl.jobs.examples.candidates import Candidates, merge_candidates
from etl.jobs.examples.formula_search import LoggedOrders, compute_replay_rate, search_formula
from etl.jobs.examples.logged_actions import select_logged_actions
from etl.jobs.examples.usability import assess_requests
from etl.labels.requests import find_requests
from etl.schemas import EVENTS
from safro.fusion import Fusion
from safro.fusion_settings import FusionSettings
from safro.lake.example_records import FormulaSuggestion, Readiness
from safro.lake.manifest import WeightOrders

MAX_SAMPLE_SIZE = 200_000  # rows of `events` plus their candidates
_GOOD_REPLAY_RATE = 0.99  # below this, other formulas are tried
_MIN_SUGGESTED_RATE = 0.5
_MIN_RATE_GAIN = 0.02


def sample_events(batches: Iterable[pa.Table]) -> tuple[pa.Table, bool]:
    """Return the first rows of `batches`, up to MAX_SAMPLE_SIZE, and whether rows were left out."""
    parts, remaining = [EVENTS.arrow_schema.empty_table()], MAX_SAMPLE_SIZE
    for rows in batches:
        sizes = np.cumsum(pc.list_value_length(rows["item_ids"]).fill_null(0).to_numpy() + 1)
        parts.append(rows.slice(0, int(np.searchsorted(sizes, remaining, side="right"))))
        if parts[-1].num_rows < rows.num_rows:
            return pa.concat_tables(parts), True
        remaining -= int(sizes.max(initial=0))
    return pa.concat_tables(parts), False


def assess_readiness(
    events: pa.Table, settings: FusionSettings, is_sample: bool, weight_orders: WeightOrders
) -> Readiness | None:
    """Return the readiness of `events` under the formula `settings`, or None if it has no rows.

    `is_sample` says that the log goes on after these rows. The last request is then ignored,
    because a flat log may have more of its rows.
    """
    if not events.num_rows:
        return None
    fusion, objectives = Fusion(settings), settings.objectives
    events = _drop_days_before_scores(events, objectives)
    request_index = find_requests(events).row_requests
    if is_sample and (keep := request_index != request_index[-1]).any():
        events = events.filter(keep)
        request_index = np.unique(request_index[keep], return_inverse=True)[1]
    count = int(request_index.max()) + 1
    candidates = merge_candidates(events, request_index, count, objectives)
    usability = assess_requests(events, request_index, candidates, fusion)
    weights, has_other_weights, propensities = select_logged_actions(
        events, request_index, count, objectives, weight_orders
    )
    if settings.production_weights:
        weights = np.where(np.isnan(weights), settings.production_weights, weights)
    weights[has_other_weights] = np.nan  # these objectives cannot replay such a request

    groups, is_usable = _group_orders(candidates, weights), usability.is_usable
    replay_rate = compute_replay_rate(groups, settings)
    invalid_counts = dict(zip(objectives, usability.is_invalid.sum(axis=0).tolist(), strict=True))
    is_shown_only = is_usable.any() and not (usability.is_kept & ~candidates.is_shown).any()
    return Readiness(
        request_count=count,
        is_sample=is_sample,
        usable_count=is_usable.sum(),
        exclusions=usability.exclusions,
        invalid_score_counts={name: n for name, n in invalid_counts.items() if n},
        transforms={name: settings.get_transform(name) for name in objectives},
        pinned_count=(is_usable & (candidates.count_by_request(usability.is_pinned) > 0)).sum(),
        is_shown_only=bool(is_shown_only),
        explored_count=(is_usable & (propensities < 1)).sum(),
        replay_rate=replay_rate,
        suggestion=_suggest_formula(groups, settings, replay_rate, any(invalid_counts.values())),
        amounts={
            n: count_logged_amounts(events, candidates, n) for n in list_feedback_names([events])
        },
    )


def _drop_days_before_scores(events: pa.Table, objectives: Sequence[str]) -> pa.Table:
    """Return `events` without the days before all `objectives` were logged for a whole day."""
    days = to_integers(events["day"])
    scores = [pc.map_lookup(events["scores"], name, "first") for name in objectives]
    scored_days = days[np.all([values.is_valid().to_numpy() for values in scores], axis=0)]
    if not scored_days.size or scored_days.min() == days.min():
        return events
    return events.filter(days >= min(scored_days.min() + 1, scored_days.max()))


def _group_orders(candidates: Candidates, weights: np.ndarray) -> list[LoggedOrders]:
    """Return the requests' candidates that have finite scores, grouped by their number."""
    rows = np.flatnonzero(np.isfinite(candidates.scores).all(axis=1))
    counts = candidates.count_by_request(rows)
    is_ordered = candidates.count_by_request(rows[candidates.is_shown[rows]]) > 0
    is_ordered &= candidates.count_by_request(candidates.positions < 1) == 0
    groups = []
    for count in np.unique(counts[is_ordered & (counts > 1)]):
        is_member = is_ordered & (counts == count)
        indices = rows[is_member[candidates.request_index[rows]]].reshape(-1, count)
        positions = np.nan_to_num(candidates.positions[indices])
        groups.append(LoggedOrders(candidates.scores[indices], weights[is_member], positions))
    return groups


def _suggest_formula(
    groups: list[LoggedOrders],
    settings: FusionSettings,
    replay_rate: float | None,
    has_invalid_scores: bool,
) -> FormulaSuggestion | None:
    """Return other settings if they replay more, or replay as well with valid scores."""
    if not groups or ((replay_rate or 0) >= _GOOD_REPLAY_RATE and not has_invalid_scores):
        return None
    best = search_formula(groups, settings)
    if best is None or best.replay_rate < _MIN_SUGGESTED_RATE:
        return None
    min_gain = -_MIN_RATE_GAIN if has_invalid_scores else _MIN_RATE_GAIN
    configured = [(name, settings.get_transform(name)) for name in settings.objectives]
    is_different = list(best.transforms.items()) != configured
    return best if is_different and best.replay_rate >= (replay_rate or 0) + min_gain else None
