"""The rollout rule, the admission of challengers, and the attribution of days. No files."""

from datetime import date, timedelta
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safro.lake.manifest import ArmRequests, DayStats, Manifest
from safro.lake.promotion_state import PromotionState
from safro_pipeline.rollout.admission import admit_challenger, compute_canary_margin
from safro_pipeline.rollout.analysis import ARM_NAMES, AllocationPeriods, create_evidence
from safro_pipeline.rollout.history import find_allocation_change_days, get_model_shares
from safro_pipeline.rollout.settings import RolloutSettings
from safro_pipeline.rollout.state_machine import decide_rollout
from safro_pipeline.rollout.traffic import compute_current_share, select_arm_days
from safro_pipeline.rollout.transitions import StateEditor
from tests.support.assessments import create_assessment
from tests.support.bundles import GRID

AUTO, MANUAL = RolloutSettings(), RolloutSettings(approval="manual")
GAIN = {"satisfaction": 0.1}
SMALL_GAIN = {"satisfaction": 0.01}  # its interval includes 0


def get_day(number):
    """Every test's allocation starts after day 0."""
    return date(2026, 1, 1) + timedelta(days=number)


def create_state(promoted=(), canary=None, settings=AUTO):
    editor = StateEditor(PromotionState(served=[GRID]), get_day(0), settings)
    for run_id in promoted:
        editor.promote_model(run_id, "manual", "")
    if canary:
        editor.start_canary(canary, "")
    return editor.state


def decide_next_state(
    state, day, settings=AUTO, compliance=1.0, is_check_failing=False, **changes_by_arm
):
    """An arm that is not named has no traffic. One that is has had it since day 1.

    The name `production` gives the canary's changes against the holdback.
    """
    evidence = {
        arm.name: create_evidence(state, arm.name, get_day(day), settings.max_days)
        for arm in (state.allocation.arms if state.allocation else ())
    }
    production = evidence["holdback"].canary if "holdback" in evidence else None
    for name, test in (evidence | {"production": production}).items():
        if test and (changes := changes_by_arm.get(name)) is not None:
            test.assessments = [create_assessment(get_day(n + 1), **changes) for n in range(day)]
            test.compliance = compliance
    return decide_rollout(StateEditor(state, get_day(day), settings), evidence, is_check_failing)


def list_new_events(before, after):
    return [change.how for change in after.changes[len(before.changes) :]]


def create_manifest(*requests_by_day):
    """Each argument maps allocation ids to one day's request counts, from day 1."""
    days = {
        get_day(number): DayStats(
            arms=[ArmRequests(rollout=key, model="m", requests=n) for key, n in requests.items()]
        )
        for number, requests in enumerate(requests_by_day, start=1)
    }
    return Manifest(days=days, through=get_day(len(days)))


@pytest.mark.parametrize(
    ("day", "changes", "expected"),
    [
        (2, None, []),
        (3, None, ["retire"]),
        (2, SMALL_GAIN, []),
        (3, SMALL_GAIN, ["ramp"]),
        (6, GAIN, ["ramp"]),
        (7, GAIN, ["rollout"]),
        (7, GAIN | {"guardrail": "unproved"}, ["ramp"]),
        (7, GAIN | {"guardrail": "suspect"}, []),
        (7, {"satisfaction": -0.04}, []),
        (1, GAIN | {"guardrail": "violated"}, ["abort"]),
        (7, GAIN | {"active_days": -0.1}, ["abort"]),
        (1, {"satisfaction": -0.1}, ["abort"]),
        (14, {"satisfaction": -0.01}, ["retire"]),
        (27, SMALL_GAIN, ["ramp"]),
        (28, SMALL_GAIN, ["retire"]),
        (55, GAIN | {"guardrail": "unproved"}, ["ramp"]),
        (56, GAIN | {"guardrail": "unproved"}, ["retire"]),
    ],
)
def test_canary_transitions(day, changes, expected):
    state = create_state(["old"], "new")
    decided = decide_next_state(state, day, canary=changes)
    assert list_new_events(state, decided) == expected
    assert decided.promoted == ("new" if expected == ["rollout"] else "old")
    assert decided.canary == ("new" if expected in ([], ["ramp"]) else None)
    assert (state.promoted_run_ids, state.canary, len(state.changes)) == (["old"], "new", 2)


@pytest.mark.parametrize(
    ("day", "gain", "gain_over_production", "margin", "is_promoted"),
    [
        (13, 0.04, None, 0, False),
        (14, 0.04, None, 0, True),
        (14, 0.02, 0.1, 0, False),
        (13, 0.0, 0.04, 0.04, False),
        (14, 0.0, 0.04, 0.04, True),
        (14, -0.02, 0.04, 0.04, False),
        (14, 0.0, 0.02, 0.04, False),
        (14, 0.04, 0.02, 0.04, False),
        (14, 0.0, None, 0.04, False),
        (7, 0.06, 0.02, 0.04, True),
    ],
)
def test_planned_look_promotes_by_its_bound(day, gain, gain_over_production, margin, is_promoted):
    """That bound is 0.03 below the estimate, and the confidence sequence's 0.05."""
    state = create_state(["old"], "new").model_copy(update={"canary_margin": margin})
    production = gain_over_production and {"satisfaction": gain_over_production}
    decided = decide_next_state(state, day, canary={"satisfaction": gain}, production=production)
    assert (decided.promoted == "new") == is_promoted
    assert decided.canary_margin == (margin if decided.canary else 0)


@pytest.mark.parametrize(
    ("against_incumbent", "against_production", "expected"),
    [
        ("passed", "violated", ["abort"]),
        ("passed", "suspect", []),
        ("passed", "unproved", ["rollout"]),
        ("violated", "passed", ["rollout"]),
        ("violated", "suspect", ["abort"]),
    ],
)
def test_guardrails_refer_to_the_production_weights(
    against_incumbent, against_production, expected
):
    state = create_state(["old"], "new")
    canary, production = GAIN | {"guardrail": against_incumbent}, {"guardrail": against_production}
    decided = decide_next_state(state, 7, canary=canary, production=production)
    assert list_new_events(state, decided) == expected


def test_holdback_outlasts_a_canary_and_its_promotion():
    state = create_state(["old"], "new")
    holdback = state.allocation.arms[0]
    assert decide_next_state(state, 7, canary=GAIN).allocation.arms == (holdback,)
    short = RolloutSettings(holdback_days=7)
    assert decide_next_state(state, 8, short, canary=SMALL_GAIN).allocation.arms[0] == holdback
    assert decide_next_state(state, 8, short, canary=GAIN).allocation.arms[0] != holdback


@pytest.mark.parametrize(
    ("search_count", "predicted_gain", "settings", "expected"),
    [
        (2000, 0.001, AUTO, 0.01),
        (1999, 0.001, AUTO, 0),
        (2000, -0.001, AUTO, 0),
        (2000, 0.001, RolloutSettings(promote_retrained=False), 0),
    ],
)
def test_margin_requires_better_model_with_twice_the_data(
    search_count, predicted_gain, settings, expected
):
    promoted = SimpleNamespace(run_id="old", data=SimpleNamespace(searches={"train": 1000}))
    evaluation = SimpleNamespace(incumbent="old", predicted_gain=predicted_gain)
    run = SimpleNamespace(
        data=SimpleNamespace(searches={"train": search_count}), evaluation=evaluation
    )
    editor = StateEditor(create_state(["old"]), get_day(0), settings)
    admit_challenger(editor, create_manifest(), "new", False, compute_canary_margin(run, promoted))
    assert (editor.state.canary, editor.state.canary_margin) == ("new", expected)


def test_allocation_shares_at_each_rollout_stage():
    state = create_state(["old"], "new")
    ramped = decide_next_state(state, 3, canary=SMALL_GAIN)
    promoted = decide_next_state(ramped, 7, canary=GAIN)
    assert [get_model_shares(s.allocation, s.promoted) for s in (state, ramped, promoted)] == [
        {"old": 0.85, "production": 0.05, "new": 0.1},
        {"old": 0.475, "production": 0.05, "new": 0.475},
        {"new": 0.95, "production": 0.05},
    ]
    assert decide_next_state(ramped, 3, canary=SMALL_GAIN) == ramped
    assert find_allocation_change_days(promoted) == {get_day(1), get_day(4), get_day(8)}


def test_harm_in_the_holdback_rolls_back_and_ends_the_canary():
    state = create_state(["first", "second"], "third")
    decided = decide_next_state(state, 7, canary=GAIN, holdback={"guardrail": "violated"})
    assert list_new_events(state, decided) == ["abort", "auto_rollback"]
    assert (decided.promoted_run_ids, decided.canary, decided.held) == (["first"], None, False)
    assert decided.allocation.arms[0].salt != state.allocation.arms[0].salt
    assert decide_next_state(decided, 14, holdback={"active_days": -0.1}).promoted is None


@pytest.mark.parametrize("blocker", [{"compliance": 0.5}, {"is_check_failing": True}])
def test_unreliable_evidence_aborts_but_never_advances(blocker):
    state = create_state(canary="new")
    assert decide_next_state(state, 6, canary=GAIN, **blocker) == state
    assert decide_next_state(state, 7, canary=GAIN, **blocker).promoted is None
    assert decide_next_state(state, 1, canary={"guardrail": "violated"}, **blocker).canary is None


@pytest.mark.parametrize(("at_start", "at_decision"), [(MANUAL, AUTO), (AUTO, MANUAL)])
def test_proved_canary_awaits_manual_approval(at_start, at_decision):
    decided = decide_next_state(
        create_state(canary="new", settings=at_start), 7, at_decision, canary=GAIN
    )
    assert (decided.promoted, decided.canary, decided.awaiting_approval) == (None, "new", "new")
    assert decide_next_state(decided, 90, at_decision, canary=SMALL_GAIN) == decided
    harmed = decide_next_state(decided, 8, at_decision, canary={"guardrail": "violated"})
    assert (harmed.canary, harmed.awaiting_approval) == (None, None)


def test_holdback_is_drawn_for_format_1_and_again_every_60_days():
    state = decide_next_state(PromotionState(format_version=1, served=[GRID, "old"]), 0)
    assert decide_next_state(state, 59, holdback={}) == state
    renewed = decide_next_state(state, 60, holdback={})
    assert renewed.allocation.arms[0].salt != state.allocation.arms[0].salt
    without_holdback = create_state(["old"], settings=RolloutSettings(holdback_share=0))
    assert decide_next_state(without_holdback, 100) == without_holdback


@pytest.mark.parametrize(
    ("canary_requests", "is_proved", "expected"),
    [
        (None, True, ("next", None)),
        (None, False, (None, "new")),  # the log has no day since the canary started
        (0, True, ("next", None)),
        (0, False, (None, "next")),
        (100, True, (None, "new")),
        (100, False, (None, "new")),
    ],
)
def test_canary_blocks_challenger_only_with_traffic(canary_requests, is_proved, expected):
    state = create_state(canary="new")
    days = [{state.allocation.allocation_id if canary_requests else None: 100}]
    manifest = create_manifest(*([] if canary_requests is None else days))
    admit_challenger(StateEditor(state, manifest.through, AUTO), manifest, "next", is_proved)
    assert (state.promoted, state.canary) == expected


def test_proved_challenger_starts_as_canary_after_automatic_rollback():
    state = decide_next_state(create_state(["bad"]), 7, holdback={"guardrail": "violated"})
    admit_challenger(StateEditor(state, get_day(7), AUTO), create_manifest(), "next", True)
    assert (state.promoted, state.canary) == (None, "next")


def test_allocation_days_are_read_from_logged_ids():
    state = decide_next_state(create_state(canary="new"), 3, canary=SMALL_GAIN)
    first, second = (change.allocation.allocation_id for change in state.changes)
    manifest = create_manifest(
        {None: 60, first: 40},  # the servers reloaded in the afternoon
        {first: 100},
        {"unknown": 100},
        {first: 95, second: 5},
        {first: 30, second: 70},
        {first: 30, second: 70},
    )
    days = select_arm_days(state, "canary", manifest)
    assert {day: allocation.allocation_id for day, allocation in days.items()} == {
        get_day(2): first,
        get_day(4): first,
        get_day(6): second,
    }
    assert AllocationPeriods.from_days(days).starts == [0, 2]
    assert compute_current_share(state, manifest) == 0.7


def test_analysis_assigns_users_as_the_ranker_does():
    allocation = create_state(["old"], "new").allocation
    periods, users = AllocationPeriods.from_days({get_day(1): allocation}), range(1, 500)
    (arms,), (models,) = periods.assign_arms([f"u{n}" for n in users]), periods.list_models()
    assert set(arms) == set(range(len(ARM_NAMES)))
    assert [models[arm] for arm in arms] == [allocation.assign_model(f"u{n}") for n in users]


@given(st.lists(st.sampled_from(["proved", "promising", "gain", "idle", "harm"]), max_size=15))
def test_allocation_always_agrees_with_the_served_stack(steps):
    state = PromotionState(served=[GRID])
    outcomes = {"gain": {"canary": GAIN}, "harm": {"holdback": {"guardrail": "violated"}}}
    for index, step in enumerate(steps):
        if step in ("proved", "promising"):
            editor = StateEditor(state, get_day(7 * index), AUTO)
            admit_challenger(editor, create_manifest(), f"run{index}", step == "proved")
        else:
            state = decide_next_state(state, 7 * index + 7, **outcomes.get(step, {}))
        expected = {state.promoted or "production", "production", state.canary} - {None}
        assert get_model_shares(state.allocation, state.promoted).keys() == expected
        assert state.canary not in state.served
    ids = [change.allocation.allocation_id for change in state.changes if change.allocation]
    assert len(ids) == len(set(ids))
