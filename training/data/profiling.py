"""Building the data profile from a sample of the training examples."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from decimal import ROUND_FLOOR, ROUND_HALF_EVEN, Context

import numpy as np
import torch

from safro.errors import InputError, InsufficientDataError, SettingsError
from safro.features import (
    ContextField,
    Features,
    FeatureSpec,
    estimate_term_bounds,
    normalize_context_value,
)
from safro.feedback_settings import get_direction
from safro.fusion import Fusion, rank_candidates
from safro.fusion_settings import FusionSettings
from training.data.examples import SPLITS, Block, Examples
from training.data.profile import DataProfile
from training.data.quick_switches import estimate_switch_similarity
from training.settings import RunSettings

MIN_SEARCHES = 20  # in each split
_SAMPLE_SEARCHES = 30_000
_SAMPLE_CANDIDATES = 200_000
_MAX_CONTEXT_FIELDS = 64
_MAX_CATEGORIES = 64
_MAX_CATEGORY_CODES = 12  # a numeric field with at most this many values is also categorical
_KNEE_FACTORS = (100, 3, 1, 0.3, 0.1, 0.01)  # times the median magnitude: from linear to log
_MAX_RATIO = 1e18  # of a score to its knee, so that its square is finite in float32
_PRODUCTION_VIOLATION_RATE = 0.01
_SIGNIFICANT_DIGITS = 3  # of a stored statistic, so that it cannot be solved for one user's value


def build_profile(examples: Examples, settings: RunSettings) -> DataProfile:
    """Return the profile of a sample of the training split.

    No mean, scale or category comes from fewer than `evaluation.min_query_users` users.
    """
    fusion, min_users = Fusion(settings.fusion), settings.evaluation.min_query_users
    searches: dict[str, int] = {split: examples.count_searches(split) for split in SPLITS}
    if min(searches.values()) < MIN_SEARCHES:
        raise InsufficientDataError(
            f"Training needs at least {MIN_SEARCHES} labelled searches with candidates in each "
            f"split, and there are {searches}. Add days or users, and check that the "
            "log has item_id and a score_<objective> for every objective."
        )
    sample = list(examples.read_blocks("train", _SAMPLE_SEARCHES))
    users = np.unique(np.concatenate([b.user_id for b in sample]), return_inverse=True)[1]
    has_enough_users = users.max() + 1 >= min_users

    scores = np.concatenate([block.scores.reshape(-1, len(fusion.objectives)) for block in sample])
    scores = np.random.default_rng(0).permutation(scores)[:_SAMPLE_CANDIDATES].astype(np.float64)
    terms = fusion.compute_terms(scores)
    if not has_enough_users:  # constants stand in for the scores
        scores = terms = np.outer([-3.0, 3.0], np.ones(len(fusion.objectives)))
    knees = [_select_knee(column) for column in scores.T]
    normalized = normalize_scores(scores, np.array(knees))

    is_all_shown = np.concatenate([(block.positions > 0).all(axis=1) for block in sample])
    spec = FeatureSpec(
        history=examples.layout.history_features,
        context=_select_context_fields(sample, min_users),
        term_bounds=estimate_term_bounds(terms),
        # If the log holds only shown results, serving passes more candidates than training saw.
        candidate_summary=bool(is_all_shown.mean() <= 0.5),
    )
    features = Features(spec, fusion.objectives)
    dense_features = np.concatenate(
        [
            features.encode_dense_features(b.history, b.contexts, fusion.compute_terms(b.scores))
            for b in sample
        ]
    )
    dense_moments = [_compute_moments(values, users, min_users) for values in dense_features.T]
    is_category = ["=" in name for name in features.columns]  # a rare category is no outlier

    has_feedback = np.any([np.isfinite(b.feedback).any(axis=(0, 1)) for b in sample], axis=0)
    observed = tuple(np.array(fusion.objectives)[has_feedback].tolist())
    is_signed = np.any([(b.feedback < 0).any(axis=(0, 1)) for b in sample], axis=0)
    relevance = _select_relevance_objective(settings)
    max_shown = max(int((block.positions > 0).sum(axis=1).max()) for block in sample)
    top_k = min(settings.reward.top_k, max_shown or settings.reward.top_k)
    sample_scores = (normalize_scores(block.scores, np.array(knees)) for block in sample)
    return DataProfile(
        searches=searches,
        top_k=top_k,
        engagement=_select_engagement_objectives(settings, observed, relevance),
        relevance=relevance,
        relevance_threshold=_compute_relevance_threshold(sample, fusion, relevance, top_k)
        if relevance and has_enough_users
        else None,
        observed=observed,
        signed=tuple(np.array(fusion.objectives)[is_signed].tolist()),
        auxiliary=observed,
        features=spec,
        query_words=True,
        number_means=[mean for mean, _ in dense_moments],
        number_scales=np.where(is_category, 0.5, [scale for _, scale in dense_moments]).tolist(),
        score_knees=knees,
        score_means=normalized.mean(axis=0).tolist(),
        score_scales=np.maximum(normalized.std(axis=0), 1e-9).tolist(),
        switch_similarity=estimate_switch_similarity(sample, sample_scores) if observed else None,
    )


def get_production_weights(settings: FusionSettings) -> np.ndarray:
    """Return the production weights [m]; equal weights if they were neither set nor logged."""
    objective_count = len(settings.objectives)
    return np.array(settings.production_weights or [1 / objective_count] * objective_count)


def normalize_scores(scores: np.ndarray, knees: np.ndarray | float) -> np.ndarray:
    """Return asinh(scores / knees): linear below an objective's knee and logarithmic above.

    Unlike a fusion term, it is finite for every score, and has no heavy tail.
    """
    # In terms of torch's vectorized log1p, which is five times as fast as any asinh.
    ratios = torch.from_numpy((scores / knees).clip(-_MAX_RATIO, _MAX_RATIO).astype(scores.dtype))
    squares = ratios.square()
    return (ratios.abs() + squares / (1 + (1 + squares).sqrt())).log1p().copysign(ratios).numpy()


def _select_knee(scores: np.ndarray) -> float:
    """Return the knee that minimizes the Jarque-Bera distance from a normal distribution."""
    if scores.min() == scores.max():
        return 1.0

    def compute_distance(knee: float) -> float:
        values = normalize_scores(scores, knee)
        values = (values - values.mean()) / values.std()
        squares = values * values
        return (squares * values).mean() ** 2 + max((squares * squares).mean() - 3, 0) ** 2 / 4

    magnitude = np.median(np.abs(scores[scores != 0]))
    return min(
        (_round_values(factor * magnitude) for factor in _KNEE_FACTORS), key=compute_distance
    )


def _compute_moments(values: np.ndarray, users: np.ndarray, min_users: int) -> tuple[float, float]:
    """Return a column's mean and scale, or (0, 1) if too few users differ from its median."""
    is_known = np.isfinite(values)
    values, users = values[is_known].astype(np.float64), users[is_known]
    if not len(values) or len(np.unique(users)) < min_users:
        return 0.0, 1.0
    is_median = values == (median := np.quantile(values, 0.5, method="lower"))
    if len(np.unique(users[~is_median])) < min_users or values.std() < 1e-4:
        return _round_values(median) if len(np.unique(users[is_median])) >= min_users else 0.0, 1.0
    scale = _round_values(values.std())
    return round(values.mean() / scale, 2) * scale, scale


def _compute_relevance_threshold(
    sample: Sequence[Block], fusion: Fusion, relevance: str, top_k: int
) -> float:
    """Return the threshold that _PRODUCTION_VIOLATION_RATE of the production lists violate."""
    weights, index = get_production_weights(fusion.settings), fusion.objectives.index(relevance)
    minimums = []
    for block in sample:
        lists = rank_candidates(fusion.compute_terms(block.scores), weights)[:, :top_k]
        minimums.append(np.take_along_axis(block.scores[..., index], lists, axis=1).min(axis=1))
    quantile = np.quantile(np.concatenate(minimums), _PRODUCTION_VIOLATION_RATE, method="lower")
    return _round_values(quantile, ROUND_FLOOR)


def _select_relevance_objective(settings: RunSettings) -> str | None:
    objectives, configured = settings.fusion.objectives, settings.reward.relevance_objective
    if configured and configured not in objectives:
        raise SettingsError(
            f"reward.relevance_objective is {configured!r}, but must be one of {list(objectives)}."
        )
    return configured or ("relevance" if "relevance" in objectives else None)


def _select_engagement_objectives(
    settings: RunSettings, observed: Sequence[str], relevance: str | None
) -> tuple[str, ...]:
    engagement = settings.reward.engagement_objectives
    if engagement is None:
        increasing = [name for name in observed if get_direction(settings.feedback, name) > 0]
        defaults = tuple(name for name in increasing if name in ("click", "long_play"))
        engagement = defaults or tuple(name for name in increasing if name != relevance)
    # Feedback with no score is not in `examples`, so only rollouts and experiments limit it.
    unscored = settings.feedback.keys() - set(settings.fusion.objectives)
    limited = {name for name, limit in settings.guardrails.limits.items() if limit < 1}
    for key, names in [
        ("reward.engagement_objectives", engagement),
        ("guardrails.limits", tuple(limited - unscored)),
    ]:
        if unknown := sorted(set(names) - set(observed)):
            raise SettingsError(
                f"{key} names {unknown}, but the objectives with feedback are {list(observed)}."
            )
    if not (engagement or settings.reward.satisfaction_weight):
        raise SettingsError("The log has no feedback, so reward.satisfaction_weight cannot be 0.")
    return engagement


def _select_context_fields(sample: Sequence[Block], min_users: int) -> tuple[ContextField, ...]:
    """Return the context fields and categories that at least `min_users` users have."""
    users: dict[str, dict[float | str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for block in sample:
        for user, context in zip(block.user_id, block.contexts, strict=True):
            for name, raw_value in context.items():
                if (value := normalize_context_value(raw_value)) != "":
                    users[name][value].add(user)
    if len(users) > _MAX_CONTEXT_FIELDS:
        raise InputError(
            f"The log has {len(users)} context_ columns; the limit is {_MAX_CONTEXT_FIELDS}."
        )
    fields = []
    for name, users_by_value in sorted(users.items()):
        user_counts = Counter({value: len(ids) for value, ids in users_by_value.items()})
        numeric_values = [value for value in user_counts if isinstance(value, float)]
        is_numeric = (
            sum(user_counts[value] for value in numeric_values) > user_counts.total() / 2
            and len(set().union(*(users_by_value[value] for value in numeric_values))) >= min_users
        )
        is_continuous = is_numeric and len(user_counts) > _MAX_CATEGORY_CODES
        categories = tuple(
            value
            for value, user_count in user_counts.most_common()
            if user_count >= min_users and not (is_continuous and isinstance(value, float))
        )
        if is_numeric or categories:
            fields.append(
                ContextField(name=name, numeric=is_numeric, categories=categories[:_MAX_CATEGORIES])
            )
    return tuple(fields)


def _round_values(value: float | np.floating, rounding: str = ROUND_HALF_EVEN) -> float:
    return float(Context(_SIGNIFICANT_DIGITS, rounding).create_decimal(float(value)))
