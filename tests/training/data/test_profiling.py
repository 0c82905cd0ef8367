import numpy as np
import pytest

from safro.errors import SettingsError
from safro.features import Features
from tests.support.synthetic_examples import IntentProblem, create_context, write_examples


def build_context(lake, edit_columns=None, count=4000, **sections):
    write_examples(lake, IntentProblem(), count, edit_columns=edit_columns)
    return create_context(lake, IntentProblem(), **sections)


def get_moments(profile, column):
    index = Features(profile.features, IntentProblem.fusion.objectives).columns.index(column)
    return profile.number_means[index], profile.number_scales[index]


def test_values_of_few_users_are_not_stored(tmp_path):
    def add_contexts(columns):
        for user, context in zip(columns["user_id"], columns["context"], strict=True):
            context |= {"balance": "0", "age": user, "plan": "free"}
            if user == "7":
                context |= {"balance": "98765", "salary": "123456", "plan": "secret"}
        columns["history"][columns["user_id"] != "7"] = np.nan

    profile = build_context(tmp_path, add_contexts).profile
    categories = {field.name: field.categories for field in profile.features.context}
    assert categories == {"age": (), "balance": (0,), "plan": ("free",)}
    assert get_moments(profile, "context:balance") == (0, 1)
    assert get_moments(profile, "history:searches_7") == (0, 1)
    assert get_moments(profile, "context:age")[0] == pytest.approx(5.5, abs=0.5)


def test_log_with_too_few_users_stores_no_statistics(tmp_path):
    profile = build_context(tmp_path, count=1000, evaluation={"min_query_users": 100}).profile
    assert {*profile.number_means, *profile.score_means} == {0}
    assert len(set(profile.score_scales)) == 1
    assert profile.relevance_threshold is None


def test_default_relevance_threshold_is_violated_by_few_production_lists(tmp_path):
    context, violations = build_context(tmp_path, reward={}), []
    for block in context.examples.read_blocks("train"):
        terms = context.fusion.compute_terms(block.scores)
        lists = context.rank_top_k(terms, context.production_weights[None])
        violations.append(context.find_violations(block, lists))
    assert np.concatenate(violations).mean() == pytest.approx(0.01, abs=0.002)


@pytest.mark.parametrize(
    "sections",
    [
        {"guardrails": {"limits": {"revenu": 0.01}}},
        {"reward": {"engagement_objectives": ["depth"]}},
        {"reward": {"relevance_objective": "bm25"}},
    ],
)
def test_settings_that_name_an_unusable_objective_are_rejected(tmp_path, sections):
    with pytest.raises(SettingsError):
        build_context(tmp_path, count=1000, **sections)
