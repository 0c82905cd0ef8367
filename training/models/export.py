"""Exporting a policy network as an ONNX bundle."""

import io
import warnings

import torch
from torch import nn

from safro.bundle import Bundle
from safro.exploration import RelevanceConstraint
from training.context import TrainingContext


def export_bundle(policy: nn.Module, context: TrainingContext, run_id: str) -> Bundle:
    """Return the bundle that serves `policy`, with the run's relevance threshold."""
    example = torch.ones(2, 8, dtype=torch.int32), torch.zeros(2, len(context.features.columns))
    graph = io.BytesIO()
    # The tracing exporter is deprecated, but takes a fraction of the newer one's time.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            policy.cpu(),
            example,
            graph,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=17,
            input_names=["characters", "numbers"],
            output_names=["weights"],
            dynamic_axes={
                "characters": {0: "requests", 1: "length"},
                "numbers": {0: "requests"},
                "weights": {0: "requests"},
            },
        )
    objective, threshold = context.profile.relevance, context.relevance_threshold
    relevance = (
        RelevanceConstraint(objective=objective, threshold=threshold, top_k=context.profile.top_k)
        if objective is not None and threshold is not None
        else None
    )
    return Bundle.from_graph(
        graph.getvalue(), run_id, context.fusion, context.features, relevance=relevance
    )
