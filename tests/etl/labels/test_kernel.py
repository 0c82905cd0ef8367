from collections import defaultdict
from datetime import timedelta

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from etl.labels.kernel import LabelKernel, RowOutcome
from etl.labels.relatedness.rule import Relatedness
from etl.labels.window import LabelWindow
from etl.settings import LabelSettings
from tests.support.kernel import build_events, label_rows
from tests.support.logs import (
    PAUSES_S,
    QUERIES,
    START,
    add_reused_ids,
    assert_labels_equal,
    generate_log,
    get_day,
    get_time,
)
from tests.support.reference import compute_reference_labels

ALWAYS = LabelSettings(related="always")
NON_DEFAULT = LabelSettings(
    related="lexical",
    alpha=0.3,
    temperature=2,
    quantile=0.25,
    keystroke_s=8,
    gap_days=2,
    baseline_days=6,
    baseline_min_users=4,
    retention_days=3,
    thin_min_users=8,
    bad_days=(get_day(3),),
    automated_searches=4,
    quick_switch_satisfies=False,
)
DAILY_USER = [("daily", get_time(number, 43_200), f"q{number}") for number in range(20)]


def label_one_user(*requests, timezone="UTC"):
    """Return the labels of (day number, second, query) requests, in a log with no thin day."""
    rows = [("u", get_time(day, second), query) for day, second, query in requests]
    labels_by_user = defaultdict(list)
    for label in label_rows(rows + DAILY_USER, get_day(18), ALWAYS, timezone):
        labels_by_user[label["user_id"]].append(label)
    return labels_by_user["u"]


def test_default_labels_equal_the_reference():
    rows = generate_log(1, users=70, days=40)
    labels = label_rows(rows, get_day(37), ALWAYS)
    assert_labels_equal(labels, compute_reference_labels(rows, get_day(37), ALWAYS))
    assert {label["baseline_source"] for label in labels} == {"user", "population", "default"}


def test_other_settings_zone_ids_and_activity_equal_the_reference():
    rows = add_reused_ids(generate_log(2, users=40, quiet_days={16}), seed=2)
    activity = [(f"{user:03d}", get_time(user % 24, 100)) for user in range(40)]
    rule = Relatedness(NON_DEFAULT)

    def is_related(first, second):
        return bool(rule.mark_related(pa.array([first]), pa.array([second]))[0])

    arguments = (rows, get_day(22), NON_DEFAULT, "America/New_York")
    expected = compute_reference_labels(*arguments, is_related, activity)
    assert_labels_equal(label_rows(*arguments, activity), expected)
    for flag in ("quick_switch", "automated"):
        assert any(label[flag] for label in expected.values())


@hypothesis_settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.sampled_from("ab"),
            st.sampled_from([0.2, 0.2, 3600, *PAUSES_S]),
            st.sampled_from(QUERIES),
            st.sampled_from([None, None, "x", "y"]),
        ),
        min_size=1,
        max_size=20,
    )
)
def test_any_sequence_of_requests_equals_the_reference(steps):
    ts, rows = START, []
    for user, pause_s, query, search_id in steps:
        ts += timedelta(seconds=pause_s)
        rows.append((user, ts, query, search_id))
    expected = compute_reference_labels(rows, get_day(9), ALWAYS)
    assert_labels_equal(label_rows(rows[::-1], get_day(9), ALWAYS), expected)


def test_every_row_has_an_outcome():
    requests = [(1, 0, "s"), (1, 0.3, "sofa"), (1, 0.3, "sofa"), (1, 60, "Sofa"), (2, 0, "bed")]
    events = build_events([("u", get_time(day, second), query) for day, second, query in requests])
    kernel = LabelKernel(ALWAYS, Relatedness(ALWAYS), LabelWindow.cover_from(get_day(1)))
    outcomes = [RowOutcome(code).name for code in kernel.label_users({"events": events}).outcomes]
    assert outcomes == ["KEYSTROKE", "SEARCH", "SEARCH", "REPEAT", "WAITING"]


@pytest.mark.parametrize("queries", [("pear", "apple"), ("apple", "pear")])
def test_tied_times_are_searches_ordered_by_text(queries):
    labels = label_one_user(*((1, 0, query) for query in queries))
    assert [(label["query"], label["gap_s"]) for label in labels] == [("apple", 0), ("pear", None)]


@pytest.mark.parametrize(
    "texts",
    [
        ["t", "と", "とう", "とうk", "とうきょう", "東京"],
        ["b", "bei", "bei ", "bei j", "北京"],
        ["ㅎ", "하", "한", "한ㄱ", "한글"],
        ["la", "lam", "lamo", "lam", "lamp"],
    ],
)
def test_input_method_and_backspace_keystrokes_are_dropped(texts):
    labels = label_one_user(*((1, 0.3 * index, text) for index, text in enumerate(texts)))
    assert [label["query"] for label in labels] == texts[-1:]


def test_another_text_after_exactly_one_second_is_a_search():
    assert len(label_one_user((1, 0, "pear"), (1, 1, "apple"))) == 2


def test_reformulation_is_measured_from_the_last_repeat():
    sofa, bed = label_one_user((1, 0, "sofa"), (1, 240, "Sofa "), (1, 480, "sofa bed"))
    assert (sofa["gap_s"], sofa["reformulated"], sofa["satisfaction"]) == (480, True, 0)
    assert bed["query"] == "sofa bed"


def test_user_baseline_is_the_interpolated_percentile():
    earlier = [(1, second, f"q{second}") for second in (0, 10, 30, 60, 100, 150)]
    label = label_one_user(*earlier, (2, 0, "today"))[-1]
    assert (label["baseline_s"], label["baseline_source"]) == (34, "user")


@pytest.mark.parametrize(
    ("start_s", "gap_s", "expected"), [(83_000, 3600, 0.684), (0, 10_800, 0.025)]
)
def test_satisfaction_has_the_documented_values(start_s, gap_s, expected):
    label, _ = label_one_user((1, start_s, "first"), (1, start_s + gap_s, "second"))
    assert label["satisfaction"] == pytest.approx(expected, abs=5e-4)


def test_satisfaction_is_null_on_the_last_day_even_if_reformulated():
    label, _ = label_one_user((18, 0, "first"), (18, 5, "second"))
    assert (label["reformulated"], label["retained"], label["satisfaction"]) == (True, None, None)


@pytest.mark.parametrize(("search_count", "expected"), [(1000, False), (1001, True)])
def test_user_day_is_automated_only_above_the_search_limit(search_count, expected):
    labels = label_one_user(*((1, 10 * index, f"q{index}") for index in range(search_count)))
    assert {label["automated"] for label in labels} == {expected}


def test_days_follow_the_time_zone():
    requests = (1, 15.5 * 3600, "a"), (1, 23.5 * 3600, "b")
    first, second = label_one_user(*requests, timezone="Asia/Shanghai")
    assert (first["day"], second["day"], first["retained"]) == (get_day(1), get_day(2), True)


def test_context_is_that_of_the_earliest_rows_in_any_row_order():
    rows = [
        ("u", get_time(0), "sofa", "id", None),
        *(("u", get_time(0), "sofa", "id", {"slot": str(slot)}) for slot in range(5)),
        *(("u", get_time(0, 9), "sofa", "id", {"late": str(slot)}) for slot in range(20)),
        ("u", get_time(0, 60), "Sofa bed", None, None),
    ]
    forward, backward = (
        label_rows(ordered, get_day(1), LabelSettings(related="always"))
        for ordered in (rows, rows[::-1])
    )
    assert forward == backward
    assert [name for name, _ in forward[0]["context"]] == ["slot"]
    assert (forward[0]["next_query"], forward[1]["context"]) == ("Sofa bed", None)
