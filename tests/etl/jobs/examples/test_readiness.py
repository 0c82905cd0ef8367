import tomllib

import numpy as np
import pytest

from etl.jobs.examples.readiness import MAX_SAMPLE_SIZE, assess_readiness, sample_events
from safro.fusion_settings import FusionSettings
from safro.lake.example_records import Exclusion
from safro.lake.manifest import Manifest
from safro_pipeline.steps.readiness import find_training_blocker, format_suggestion
from tests.support.candidates import FUSION, build_events, create_event, simulate_events
from tests.support.logs import get_day

NAMES = ("a", "b", "c", "d", "e", "f", "g", "h")
WEIGHTS = (0.8, 0.5, -0.3, 1.3, 0.2, 1.0, 0.65, -0.9)


def assess_events(events, settings=FUSION, is_sample=False):
    orders = Manifest().get_weight_orders(settings.objectives)
    return assess_readiness(build_events(events), settings, is_sample, orders)


def create_settings(count, **transforms):
    return FusionSettings(objectives=NAMES[:count], transforms=transforms)


def test_log_of_the_configured_formula_is_ready():
    readiness = assess_events(simulate_events(FUSION, (0.3, 0.7)))
    assert (readiness.usable_count, readiness.request_count, readiness.exclusions) == (200, 200, ())
    assert (readiness.replay_rate, readiness.suggestion) == (1, None)
    assert not readiness.is_shown_only


def test_log_of_shown_results_only_is_recognised():
    assert assess_events(simulate_events(FUSION, (0.3, 0.7), shown=12)).is_shown_only


def test_each_cause_is_counted_with_its_column_and_no_text_is_stored():
    lists = [
        [("a", 1, (1, -2)), ("b", 2, (1, -3))],
        [("a", 1, (1, 1)), ("b", None, (1, -3)), ("ad", 2, None)],
        [("a", 0, (1, 1))],
    ]
    readiness = assess_events(
        [create_event(r, user_id=f"private {n}", query="private") for n, r in enumerate(lists)]
    )
    assert [(e.cause, e.column, e.search_count) for e in readiness.exclusions] == [
        ("invalid_position", "position", 1),
        ("invalid_score", "score_quality", 1),
    ]
    assert readiness.invalid_score_counts == {"quality": 3}
    assert (readiness.usable_count, readiness.pinned_count) == (1, 1)
    assert "private" not in readiness.model_dump_json()


def test_replay_needs_logged_or_production_weights():
    events = [event | {"weights": None} for event in simulate_events(FUSION, (0.3, 0.7))]
    assert assess_events(events).replay_rate is None
    assert assess_events(events, FUSION.with_default_weights((0.3, 0.7))).replay_rate == 1


@pytest.mark.parametrize(
    ("actual", "configured_order", "low"),
    [
        (create_settings(3, a="log", b="log", c="log"), "abc", 0.01),
        (create_settings(4, a="logit", c="linear", d="log"), "dbac", 0.01),
        (create_settings(3, a="linear", b="linear", c="linear"), "abc", -5),
        (create_settings(5, **dict.fromkeys("abcde", "log")), "ecabd", 0.01),
        (create_settings(8, a="log", d="logit", f="log", h="linear"), "abcdefgh", 0.01),
        (create_settings(8, **dict.fromkeys(NAMES, "log")), "hgfedcba", 0.01),
    ],
)
def test_suggested_settings_replay_the_log(actual, configured_order, low):
    events = simulate_events(actual, WEIGHTS[: len(actual.objectives)], low=low)
    readiness = assess_events(events, FusionSettings(objectives=tuple(configured_order)))
    assert (readiness.replay_rate or 0) < 0.9
    printed = tomllib.loads("\n".join(format_suggestion(readiness.suggestion)))["fusion"]
    assert tuple(printed["objectives"]) == actual.objectives
    corrected = assess_events(events, FusionSettings(**printed))
    assert (corrected.replay_rate, corrected.usable_count, corrected.suggestion) == (1, 200, None)


def test_product_of_powers_with_zero_scores_is_recognised():
    actual = create_settings(3, a="log", b="log", c="log")
    events = simulate_events(actual, (0.8, 0.5, 0.3))
    for event in events:  # the last candidates rank last under `log` in any case
        event["scores"]["b"][-3:] = [0, 0, 0]
    suggestion = assess_events(events, create_settings(3)).suggestion
    assert (suggestion.transforms, suggestion.replay_rate) == (actual.transforms, 1)


def test_readiness_suggests_no_formula_for_an_unreplayable_order():
    rng, events = np.random.default_rng(0), simulate_events(FUSION, (0.3, 0.7))
    for event in events:
        rng.shuffle(event["positions"])
    readiness = assess_events(events)
    assert readiness.replay_rate < 0.05
    assert (readiness.suggestion, readiness.usable_count) == (None, 200)


def test_sample_is_bounded_and_ignores_its_partial_last_request():
    batch = build_events(simulate_events(FUSION, (0.3, 0.7), count=1000))
    events, is_sample = sample_events([batch] * 100)
    assert (len(events), is_sample) == (MAX_SAMPLE_SIZE // 13, True)
    assert sample_events([batch]) == (batch, False)
    flat = [create_event([("a", 1, (1, 1))]), create_event([("a", None, (1, 1))], user_id="v")]
    readiness = assess_events(flat, is_sample=True)
    assert (readiness.request_count, readiness.exclusions) == (1, ())


@pytest.mark.parametrize(
    ("days", "is_blocked"),
    [
        ([(90, {"invalid_score": 10})], False),
        ([(89, {"invalid_score": 6, "missing_score": 5})], True),
        ([(89, {"invalid_score": 11, "no_candidates": 500})], True),
        ([(50, {"conflict": 20, "nothing_shown": 30})], False),
        ([(0, {"missing_score": 500}), (100, {})], False),
        ([(0, {"invalid_score": 500}), (100, {})], True),
        ([(0, {"no_candidates": 5})], True),
    ],
)
def test_training_is_blocked_above_a_tenth_of_invalid_scores(days, is_blocked):
    days = [
        (usable_count, [Exclusion(cause=c, column="x", search_count=n) for c, n in counts.items()])
        for usable_count, counts in days
    ]
    assert bool(find_training_blocker(days)) == is_blocked


def test_day_on_which_a_score_begins_does_not_block_training():
    def create_day(usable_count, missing_count):
        exclusion = Exclusion(cause="missing_score", column="score_a", search_count=missing_count)
        return usable_count, [exclusion]

    days = [create_day(0, 100), create_day(40, 60), create_day(100, 0)]
    assert find_training_blocker(days) is None
    assert "60 of 240 searches" in find_training_blocker([*days, create_day(40, 60)])


def test_readiness_starts_after_the_day_on_which_a_score_begins():
    events = simulate_events(FUSION, (0.6, 0.4), count=30)
    for index, event in enumerate(events):
        event["day"] = get_day(index // 10)
        if index < 15:
            del event["scores"]["quality"]
    readiness = assess_events(events)
    assert (readiness.usable_count, readiness.request_count) == (10, 10)


def test_request_that_another_score_ranked_is_not_replayed():
    events = simulate_events(create_settings(2), WEIGHTS[:2], count=20)
    for event in simulate_events(create_settings(3), WEIGHTS[:3], count=20):
        events.append(event | {"query": "other", "objectives": NAMES[:3]})
    settings = FusionSettings(objectives=NAMES[:2], production_weights=WEIGHTS[:2])
    readiness = assess_events(events, settings)
    assert (readiness.usable_count, readiness.replay_rate) == (40, 1)
