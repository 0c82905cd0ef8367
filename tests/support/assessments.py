"""Results of a comparison of arms, with chosen values."""

from safro.statistics.intervals import Effect, Interval
from safro_pipeline.analysis.sequential.results import Assessment, GuardrailCheck


def create_effect(change, margin=0.05):
    """Return an effect on a control of 1. Fixed-horizon intervals are 0.6 times as wide."""
    sequential, fixed = (
        Interval(value=change, low=change - width, high=change + width)
        for width in (margin, 0.6 * margin)
    )
    return Effect(
        control=1,
        treatment=1 + change,
        difference=sequential,
        fixed_horizon=fixed,
        relative=sequential,
        sequential_bounds=sequential,
        fixed_horizon_bounds=fixed,
        planned_bounds=fixed,
    )


def create_assessment(day, guardrail="passed", **changes):
    """Return an assessment with the given changes by metric, and one guardrail, on clicks."""
    names = ("satisfaction", "active_days", "click_per_search", "click_per_user")
    changes = dict.fromkeys(names, 0.0) | changes
    return Assessment(
        day=day,
        metrics={name: create_effect(change) for name, change in changes.items()},
        guardrails={"click": GuardrailCheck(limit=0.02, max_risk=0.1, status=guardrail)},
    )
