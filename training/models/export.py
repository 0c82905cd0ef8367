"""Exporting a policy network as an ONNX bundle."""

import logging
import warnings

import torch
from onnx.version_converter import convert_version
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import nn

from safro.bundle import Bundle
from safro.exploration import RelevanceConstraint
from training.context import TrainingContext

# Ports in other languages rely on these. The exporter's defaults need a newer ONNX Runtime.
_OPSET_VERSION = 17
_IR_VERSION = 8

logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is absent


def export_bundle(policy: nn.Module, context: TrainingContext, run_id: str) -> Bundle:
    """Return the bundle that serves `policy`, with the run's relevance threshold."""
    graph = _export_graph(policy, len(context.features.columns))
    objective, threshold = context.profile.relevance, context.relevance_threshold
    relevance = (
        RelevanceConstraint(objective=objective, threshold=threshold, top_k=context.profile.top_k)
        if objective is not None and threshold is not None
        else None
    )
    return Bundle.from_graph(graph, run_id, context.fusion, context.features, relevance=relevance)


def _export_graph(policy: nn.Module, column_count: int) -> bytes:
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            policy.cpu(),
            (torch.ones(2, 8, dtype=torch.int32), torch.zeros(2, column_count)),
            input_names=["characters", "numbers"],
            output_names=["weights"],
            dynamic_shapes=({0: "requests", 1: "length"}, {0: "requests"}),
            opset_version=18,  # asked for less, it may silently keep 18
            verbose=False,
        )
    assert program
    # The metadata holds stack traces, whose paths would make the checksum depend on the machine.
    ClearMetadataAndDocStringPass()(program.model)
    model = convert_version(program.model_proto, _OPSET_VERSION)
    model.ir_version = _IR_VERSION
    return model.SerializeToString()
