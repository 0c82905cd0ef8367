"""The exported graph against the torch network, for each kind of actor."""

import logging

import numpy as np
import onnx
import pytest
import torch

import training
from training.algorithms.baselines.auro import Auro
from training.models.encoder import QueryEncoder
from training.models.export import export_bundle
from training.models.policy import BlendedActor, DiscreteActor, FixedActor, PolicyNetwork

QUERIES = ["", "a", "learn chess", "如何下棋", "word " * 100, "funny pasta", "x y z"]


def create_continuous_actor(context):
    blended = BlendedActor(Auro(context).actor, context.production_weights)
    blended.set_fallback(1 / 64)
    return blended


ACTORS = {
    "discrete": DiscreteActor,
    "no_traf": lambda context: DiscreteActor(context.with_changes(training={"traf": False})),
    "fixed": lambda context: FixedActor(context.production_weights),
    "continuous": create_continuous_actor,
}


@pytest.mark.parametrize("name", ACTORS)
def test_export_is_silent_portable_and_equals_network(intent_context, name, capfd, caplog):
    torch.manual_seed(0)
    rng, encoder = np.random.default_rng(0), QueryEncoder(intent_context.profile)
    torch.nn.init.normal_(encoder.ngram_embeddings[1:])
    network = PolicyNetwork(encoder, ACTORS[name](intent_context)).eval()
    bundle = export_bundle(network, intent_context, "run")
    assert capfd.readouterr() == ("", "")
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []

    model = onnx.load_from_string(bundle.graph)
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 17)]
    assert training.__path__[0].encode() not in bundle.graph

    for queries in (QUERIES, *([query] for query in QUERIES)):
        request = queries, [], None, rng.random((len(queries), 6, 3))
        expected = network(*map(torch.from_numpy, bundle.encode_inputs(*request).values()))
        np.testing.assert_allclose(bundle.choose_weights(*request), expected.detach(), atol=1e-5)
