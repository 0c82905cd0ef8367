"""The label study, from the sums over a lake's users to a verdict."""

from collections.abc import Mapping

import numpy as np

from etl.jobs.study.cohort import Cohort
from etl.jobs.study.kernel import StudySums
from etl.jobs.study.regression import CONTROL_COUNTS, Residuals, residualize_on
from etl.jobs.study.settings import StudySettings
from etl.settings import LabelSettings
from safro.errors import InsufficientDataError
from safro.statistics.estimate import Estimate
from safro.statistics.intervals import Interval
from safro_pipeline.analysis.study.groups import summarize_behaviours, summarize_outcome_groups
from safro_pipeline.analysis.study.result import Contribution, LabelVariant, Study, StudyVerdict

MIN_USERS = 30

_REASONS: dict[StudyVerdict, str] = {
    "predicts": "The label predicts later retention beyond activity and next-day return.",
    "predicts_via_activity": "The label predicts later retention beyond prior activity and "
    "next-day return, but is not shown to add to the activity of the following week.",
    "reversed": "At equal activity, users with higher labels return less.",
    "no_gain": "The label adds nothing to activity as a predictor of later retention.",
    "inconclusive": "This log has too few users to show whether the label predicts later "
    "retention beyond activity.",
}


def build_sweep(
    current: LabelSettings, settings: StudySettings
) -> dict[tuple[str, float], LabelSettings]:
    """Return label definitions by (setting, value). Each differs from `current` in one setting."""
    grids = {
        "alpha": settings.alphas,
        "quantile": settings.quantiles,
        "temperature": settings.temperatures,
        "quick_switch_satisfies": (False, True),
    }
    return {
        (name, value): current.model_copy(update={name: value})
        for name, grid in grids.items()
        for value in sorted({*grid, getattr(current, name)})
    }


def summarize_study(
    sums: StudySums | None,
    cohort: Cohort,
    definitions: list[LabelSettings],
    sweep: Mapping[tuple[str, float], LabelSettings],
    min_gain: float,
) -> Study:
    """Return the study's result. `definitions` are those of `sums`, the lake's own first."""
    if sums is None or sums.user_count < MIN_USERS:
        raise InsufficientDataError(
            f"The study needs at least {MIN_USERS} users who searched between {cohort.first_day} "
            f"and {cohort.last_day}, and this lake has {sums.user_count if sums else 0}."
        )
    user_day_count = round(sums.grams[:, 0, 0].sum())
    constant, prior, next_day, horizon = (residualize_on(sums.grams, n) for n in CONTROL_COUNTS)
    if (total_error := constant.squared_error.sum()) < 1e-9 * user_day_count:
        raise InsufficientDataError("All users have the same outcome: there is nothing to predict.")

    variants = [
        LabelVariant(
            setting=setting,
            value=value,
            current=index == 0,
            mean=sums.term_grams[index, 0, 1] / sums.term_grams[index, 0, 0],
            correlation=_compute_paper_criterion(sums.term_grams[index]),
            gain=_get_interval(next_day.estimate_gain(index)),
            change=_get_interval(next_day.estimate_gain(index) - next_day.estimate_gain(0)),
        )
        for (setting, value), definition in sweep.items()
        for index in [definitions.index(definition)]
    ]
    beyond_prior, beyond_all = _estimate_contribution(next_day), _estimate_contribution(horizon)
    verdict = decide_study_verdict(beyond_prior, beyond_all, min_gain)
    unexplained = next_day.squared_error.sum() / total_error
    return Study(
        labels=definitions[0],
        verdict=verdict,
        reason=_REASONS[verdict],
        through=cohort.through,
        first_day=cohort.first_day,
        last_day=cohort.last_day,
        outcome_days=cohort.spans["outcome"],
        users=sums.user_count,
        user_days=user_day_count,
        explained={
            "the label alone": float(constant.estimate_gain(0).value),
            "prior activity": 1 - prior.squared_error.sum() / total_error,
            "and next-day return": 1 - unexplained,
            "and the label": 1 - unexplained * (1 - beyond_prior.gain.value),
        },
        beyond_prior=beyond_prior,
        beyond_all=beyond_all,
        groups=summarize_outcome_groups(sums.groups),
        behaviours=summarize_behaviours(sums.behaviours),
        variants=variants,
    )


def decide_study_verdict(
    beyond_prior: Contribution, beyond_all: Contribution, min_gain: float
) -> StudyVerdict:
    """Return the verdict. The second test never overrules a gain that the first one estimates.

    It controls for the following week's activity, through which satisfaction itself would act.
    """

    def has_gain(contribution: Contribution) -> bool:
        return contribution.gain.low > 0 and contribution.gain.value >= min_gain

    if not has_gain(beyond_prior):
        may_be_useful = beyond_prior.gain.value >= min_gain
        is_excluded = min(beyond_prior.ceiling, beyond_all.ceiling) < min_gain
        return "no_gain" if is_excluded and not may_be_useful else "inconclusive"
    if (beyond_all if has_gain(beyond_all) else beyond_prior).slope.value < 0:
        return "reversed"
    return "predicts" if has_gain(beyond_all) else "predicts_via_activity"


def _compute_paper_criterion(gram: np.ndarray) -> float | None:
    """Return the label's correlation with its gap term plus that with `retained`."""
    means = gram[0, 1:] / gram[0, 0]
    covariance = gram[1:, 1:] / gram[0, 0] - np.outer(means, means)
    variances = np.diag(covariance)
    if variances.min() < 1e-12:
        return None
    return float((covariance[0, 1:] / np.sqrt(variances[0] * variances[1:])).sum())


def _get_interval(estimate: Estimate) -> Interval:
    """A constant label has no estimate, and adds exactly 0."""
    return estimate.compute_interval() if estimate.cluster_count > 1 else Interval.from_margin(0, 0)


def _estimate_contribution(residuals: Residuals) -> Contribution:
    slope = _get_interval(residuals.estimate_slope(0))
    ceiling = residuals.compute_gain_at(max(-slope.low, slope.high), 0)
    return Contribution(
        gain=_get_interval(residuals.estimate_gain(0)), slope=slope, ceiling=ceiling
    )
