import pytest

from safro.statistics.guardrails import GuardrailRule
from safro.statistics.intervals import Interval
from tests.support.assessments import create_effect

RULE = GuardrailRule(limit=0.02, max_risk=0.10)
DECREASE = RULE._replace(direction=-1)


@pytest.mark.parametrize(
    ("per_search", "per_user", "expected"),
    [
        ((0.0, 0.05), (0.0, 0.3), "passed"),
        ((0.0, 0.3), (0.0, 0.3), "unproved"),  # the bound does not exclude max_risk
        ((-0.03, 0.05), (-0.03, 0.3), "unproved"),  # the estimate is beyond the limit
        ((-0.10, 0.10), (-0.10, 0.3), "suspect"),
        ((-0.10, 0.05), (-0.10, 0.3), "violated"),
        ((-0.10, 0.05), (0.05, 0.3), "unproved"),  # more searches, and no loss per user
        ((0.0, 0.05), (-0.20, 0.05), "violated"),
    ],
)
def test_online_status(per_search, per_user, expected):
    effects = create_effect(*per_search), create_effect(*per_user)
    assert RULE.check_online(*effects) == expected
    mirrored = (create_effect(-change, margin) for change, margin in (per_search, per_user))
    assert DECREASE.check_online(*mirrored) == expected


@pytest.mark.parametrize(
    ("estimate", "margin", "expected"),
    [
        (-0.01, 0.05, "passed"),
        (-0.01, 0.3, "unproved"),
        (-0.03, 0.05, "exceeded"),
        (-0.10, 0.05, "broken"),
    ],
)
def test_off_policy_status(estimate, margin, expected):
    change = Interval.from_margin(estimate, margin)
    assert RULE.check_off_policy(estimate, change, change.low) == expected
    assert DECREASE.check_off_policy(-estimate, change * -1, -change.low) == expected
    assert GuardrailRule(1, 1).check_off_policy(estimate, change, change.low) == "off"


def test_prediction_without_interval_never_passes():
    statuses = [RULE.check_off_policy(estimate, None, None) for estimate in (0.5, -0.5)]
    assert statuses == ["unproved", "exceeded"]
