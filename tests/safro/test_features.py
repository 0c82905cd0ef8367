import numpy as np
import pytest

from safro.context import flatten_context
from safro.features import ContextField, Features, FeatureSpec, estimate_term_bounds
from tests.support.bundles import OBJECTIVES, SPEC

TERMS = np.random.default_rng(0).normal(size=(1, 20, 4))


def encode_context(context, spec=SPEC):
    features = Features(spec, OBJECTIVES)
    row = features.encode_dense_features(None, [context], TERMS)
    np.testing.assert_allclose(features.encode_request([], flatten_context(context), TERMS[0]), row)
    return row.tobytes()


@pytest.mark.parametrize(
    ("logged", "served"),
    [
        ({"app_version": "beta"}, {"app.version": " beta"}),
        ({"app_version": "2"}, {"app": {"version": 2}}),
        ({"app_version": "2.0"}, {"App Version": np.int8(2)}),
        ({"is_member": "True"}, {"is_member": True}),
        ({"is_member": "FALSE"}, {"isMember": np.False_}),
        ({"age_days": "0.1"}, {"age_days": np.float32(0.1)}),
    ],
)
def test_logged_and_served_context_encode_alike(logged, served):
    assert encode_context(logged) == encode_context(served) != encode_context({})


@pytest.mark.parametrize("value", [None, "", np.nan, np.inf, "old", [1], 10**400, b"x"])
def test_unusable_number_is_missing(value):
    assert encode_context({"age_days": value}) == encode_context({})


@pytest.mark.parametrize("category", ["True", "t"])
def test_other_spelling_of_category_matches_boolean(category):
    spec = FeatureSpec(context=[ContextField(name="paid", numeric=False, categories=[category])])
    assert encode_context({"paid": True}, spec) == encode_context({"paid": category}, spec)
    assert encode_context({"paid": True}, spec) != encode_context({}, spec)


def test_clipped_terms_are_finite_and_keep_their_scale():
    terms = np.random.default_rng(0).normal(-9, 1, size=(5000, 4))
    terms[:1500, 0], terms[0, 1], terms[:, 2], terms[:9, 3] = -np.inf, 1e200, -np.inf, np.inf
    features = Features(FeatureSpec(term_bounds=estimate_term_bounds(terms)), OBJECTIVES)
    clipped = features.clip_terms(terms)
    assert clipped.std(axis=0).max() < 3
    assert clipped[:1500, 0].max() < clipped[1500:, 0].min()
    assert (clipped[9:, 3] == terms[9:, 3]).all()
    assert np.isfinite(features.encode_dense_features(np.zeros((1, 7)), [], terms[None])).all()


def test_features_without_summary_ignore_candidates():
    features = Features(SPEC.model_copy(update={"candidate_summary": False}), OBJECTIVES)
    few, many = (features.encode_dense_features(None, [], TERMS[:, :n]) for n in (0, 20))
    np.testing.assert_array_equal(few, many)
    assert few.shape == (1, len(features.columns)) == (1, len(features.blank))
