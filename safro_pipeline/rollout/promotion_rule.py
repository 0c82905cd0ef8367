"""What a canary's evidence proves.

A claim is proved by its confidence sequence on any day, or by its planned bound at the latest of
four planned looks. A false claim is ever proved with a probability under 5%. A promotion needs
every claim, so that also bounds the probability of each type of wrong promotion.
"""

from datetime import date, timedelta

from safro.statistics.intervals import Effect
from safro.statistics.metrics import SATISFACTION, get_feedback_metrics
from safro_pipeline.analysis.sequential.descriptions import describe_effect
from safro_pipeline.analysis.sequential.results import Assessment
from safro_pipeline.rollout.evidence import RolloutEvidence

RETRAINED_MARGIN = 0.01  # of mean satisfaction, which lies between 0 and 1
_LOOK_COUNT = 4  # PLANNED_TAIL is set for this many


def list_look_days(first_day: date, max_days: int) -> list[date]:
    """Return the days of the planned looks: days 14, 28, 42 and 56 of the test by default."""
    day_counts = (max_days * look // 2 for look in range(1, _LOOK_COUNT + 1))
    return [first_day + timedelta(days=count - 1) for count in day_counts]


def prove_guardrails(evidence: RolloutEvidence) -> RolloutEvidence:
    """Return `evidence` in whose last assessment a guardrail has `passed` only if that is proved.

    The bound that passes it in a single readout would not hold if it were read every day.
    """
    *earlier, latest = evidence.assessments
    planned, checks = _find_planned_metrics(evidence, evidence.look_days), dict(latest.guardrails)
    for objective in latest.list_guardrails("passed", "unproved"):
        name, rule = get_feedback_metrics(objective).per_search.name, checks[objective].rule
        now, then = latest.metrics.get(name), planned.get(name)
        is_proved = rule.is_passed(now.relative if now else None)
        is_proved |= rule.is_passed(then.planned_bounds if then else None)
        status = "passed" if is_proved else "unproved"
        checks[objective] = checks[objective].model_copy(update={"status": status})
    latest = latest.model_copy(update={"guardrails": checks})
    return evidence.model_copy(update={"assessments": [*earlier, latest]})


def combine_guardrails(canary: RolloutEvidence, production: RolloutEvidence | None) -> Assessment:
    """Return the canary's last assessment, with its guardrails against `production` applied.

    Limits refer to the production weights, so a canary may give up the incumbent's surplus, and
    may not add to its loss.
    """
    latest = canary.assessments[-1]
    checks = dict(latest.guardrails)
    for name, check in production.assessments[-1].guardrails.items() if production else ():
        is_violated = name in latest.list_guardrails("violated")
        if check.status == "passed" or (check.status == "suspect" and not is_violated):
            checks[name] = check
    return latest.model_copy(update={"guardrails": checks})


def describe_gain(
    canary: RolloutEvidence, production: RolloutEvidence | None, margin: float
) -> str | None:
    """Return the proof of a gain in satisfaction, or None if there is none.

    With a positive `margin`, a planned look must exclude that loss against the incumbent, and show
    a gain against `production`: the incumbent itself may no longer have one.
    """
    latest = canary.assessments[-1].metrics.get(SATISFACTION.name)
    if latest and latest.difference.low > 0:
        return describe_effect(SATISFACTION.name, latest)
    claims = [(canary, margin), (production, 0)] if margin and production else [(canary, 0)]
    proofs = []
    for evidence, allowed_loss in claims:
        effect = _find_planned_metrics(evidence, canary.look_days).get(SATISFACTION.name)
        if not (effect and (bounds := effect.planned_bounds)):
            return None
        if bounds.low * effect.control <= -allowed_loss:
            return None
        proofs.append(
            f"{bounds.value:+.2%} (at least {bounds.low:+.2%}) against {evidence.baseline}"
        )
    return f"at a planned look, satisfaction changed by {' and '.join(proofs)}"


def _find_planned_metrics(evidence: RolloutEvidence, look_days: list[date]) -> dict[str, Effect]:
    """Return the effects at the latest of `look_days` that the log has reached, if any."""
    look_day = max((day for day in look_days if day <= evidence.through), default=date.min)
    return next((a.metrics for a in reversed(evidence.assessments) if a.day <= look_day), {})
