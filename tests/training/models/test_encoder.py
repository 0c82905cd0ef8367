import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safro.features import Features, FeatureSpec
from training.data.profile import DataProfile
from training.models.encoder import QueryEncoder

FEATURES = Features(FeatureSpec(), ("a", "b"))
ENCODER = QueryEncoder(DataProfile.model_construct(query_words=True))
ENCODER.ngram_embeddings.data[1:].normal_(generator=torch.Generator().manual_seed(0))


def embed_queries(*queries):
    return ENCODER(torch.from_numpy(FEATURES.encode_queries(queries))).detach().numpy()


def test_query_embedding_is_the_sum_of_its_words():
    both, reordered, first, second = embed_queries("oak sofa", "sofa  OAK", "oak", "sofa")
    assert both == pytest.approx(first + second, abs=1e-5)
    assert both == pytest.approx(reordered, abs=1e-5)
    assert first != pytest.approx(second, abs=0.1)


@given(st.text(st.characters(codec="utf-8"), max_size=80) | st.text("ab 红", max_size=80))
def test_embedding_does_not_depend_on_the_padding_of_a_batch(query):
    assert embed_queries(query)[0] == pytest.approx(embed_queries(query, "x" * 64)[0], abs=1e-4)
