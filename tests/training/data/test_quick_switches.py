"""Which target the default chooses, and what it changes."""

import numpy as np
import pytest

from tests.support.synthetic_examples import (
    IntentProblem,
    create_context,
    write_examples,
)
from training.context import OUTCOMES
from training.data.profile import SwitchSimilarity


def create_switching_context(lake, switches_are_failures, has_feedback=True):
    """A search with no feedback has failed. Half of the failures are reformulated."""

    def add_behaviours(columns):
        rng, has_failed = np.random.default_rng(1), np.nansum(columns["feedback"], (1, 2)) == 0
        columns["reformulated"] = has_failed & (rng.random(len(has_failed)) < 0.5)
        rates = np.where(has_failed == switches_are_failures, 0.6, 0.01)
        columns["quick_switch"] = ~columns["reformulated"] & (rng.random(len(rates)) < rates)
        columns["satisfaction"] *= ~columns["reformulated"]
        if not has_feedback:
            columns["feedback"][:] = np.nan

    write_examples(lake, IntentProblem(), edit_columns=add_behaviours)
    return create_context(lake, IntentProblem())


def get_switch_outcomes(context):
    """Return the mean target and the mean stored label of the quick switches."""
    block = next(context.examples.read_blocks("test"))
    means = context.get_outcomes(block)[block.quick_switch].mean(axis=0)
    return means[OUTCOMES.index("satisfaction")], means[OUTCOMES.index("label")]


def test_switches_that_resemble_reformulations_get_a_target_of_zero(tmp_path):
    context = create_switching_context(tmp_path, switches_are_failures=True)
    target, label = get_switch_outcomes(context)
    assert context.profile.switch_similarity.value > 0.7
    assert (target, label > 0.3) == (0, True)
    plain = context.with_changes(reward={"target": "label"})
    assert get_switch_outcomes(plain) == (label, label)


@pytest.mark.parametrize(("are_failures", "has_feedback"), [(False, True), (True, False)])
def test_other_logs_keep_the_label_unless_the_setting_says_otherwise(
    tmp_path, are_failures, has_feedback
):
    context = create_switching_context(tmp_path, are_failures, has_feedback)
    target, label = get_switch_outcomes(context)
    assert target == label > 0.3
    forced = context.with_changes(reward={"target": "no_quick_switch"})
    assert get_switch_outcomes(forced) == (0, label)


def test_choice_changes_only_on_clear_evidence():
    choices = [None]
    for value in (0.55, 0.45, 0.3, 0.1, 0.55, 0.7, 0.9):
        similarity = SwitchSimilarity(value=value, standard_error=0.1)
        choices.append(similarity.indicates_failure(choices[-1]))
    assert choices[1:] == [True, True, True, False, False, False, True]
