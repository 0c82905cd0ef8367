"""Whether a canary's evidence shows a gain in satisfaction.

The confidence sequence holds for any number of looks, and so is wide. A canary's test is short,
so it also gets three planned looks, at which the fixed-horizon 95% interval decides. Their data
overlap, and together they promote under 5% of the canaries that have no gain.
"""

from collections.abc import Sequence

from safro.statistics.metrics import REFORMULATION, SATISFACTION
from safro_pipeline.analysis.sequential.descriptions import describe_effect
from safro_pipeline.analysis.sequential.results import Assessment

PLANNED_LOOK_DAYS = (14, 21, 28)


def describe_gain(assessments: Sequence[Assessment], margin: float) -> str | None:
    """Return the evidence of a gain in the daily `assessments`, or None if there is none.

    With a positive `margin`, it is enough to exclude a loss of that size.
    """
    latest = assessments[-1].metrics.get(SATISFACTION.name)
    if latest and latest.difference.low > 0:
        return describe_effect(SATISFACTION.name, latest)
    day_count = max((days for days in PLANNED_LOOK_DAYS if days <= len(assessments)), default=0)
    metrics = assessments[day_count - 1].metrics if day_count else {}
    effects = (metrics.get(metric.name) for metric in (SATISFACTION, REFORMULATION))
    gain, reformulation = (effect and effect.fixed_horizon for effect in effects)
    if not (gain and reformulation):
        return None
    summary = (
        f"at the planned look of day {day_count}, satisfaction changed by {gain.value:+.4f} "
        f"({gain.low:+.4f} to {gain.high:+.4f})"
    )
    if gain.low > 0 and reformulation.high < 0:
        return f"{summary} and reformulation fell"
    if margin and gain.low > -margin and gain.high > 0 and reformulation.low < 0:
        return f"{summary}, which excludes losing the promoted model's gain of {margin:.4f}"
    return None
