"""Tiny ONNX policies and the lake files that serving reads, with no Spark and no training."""

import numpy as np
import onnx
from onnx import numpy_helper

from safro.assignment import PRODUCTION, Allocation, Arm
from safro.bundle import Bundle
from safro.features import ContextField, Features, FeatureSpec
from safro.fusion import Fusion
from safro.fusion_settings import FusionSettings
from safro.lake import storage
from safro.lake.manifest import Manifest
from safro.lake.promotion_state import PromotionState
from safro.lake.registry import Registry, RunHeader

OBJECTIVES = ("bm25", "click", "revenue", "relevance")
GRID = FusionSettings(objectives=OBJECTIVES, production_weights=(0.4, 0.2, 0.2, 0.2))
SHOP = FusionSettings(
    objectives=OBJECTIVES,
    production_weights=(0.8, 0.6, -0.2, 1.0),
    transforms={"bm25": "log", "click": "logit", "revenue": "log", "relevance": "linear"},
    scales={"bm25": 4},
)
SPEC = FeatureSpec(
    context=(
        ContextField(name="age_days", numeric=True, categories=()),
        ContextField(name="app_version", numeric=False, categories=("beta", 2.0)),
        ContextField(name="is_member", numeric=False, categories=("true", "false")),
    ),
    term_bounds=((-5, 3), (-6, 6), (-7, 1), (-1, 2)),
)
_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
policy (int32[requests, length] characters, float[requests, columns] numbers)
    => (double[requests, objectives] weights) {
    is_missing = IsNaN(numbers)
    known = Where(is_missing, missing_value, numbers)
    projected = MatMul(known, projection)
    codes = Cast<to = 1>(characters)
    code_sum = ReduceSum(codes, last_axis)
    angles = Mul(code_sum, frequencies)
    query_logits = Sin(angles)
    logits = Add(projected, query_logits)
    action = ArgMax<axis = 1, keepdims = 0>(logits)
    weights = Gather(actions, action)
}
"""


def create_bundle(run_id="first", settings=SHOP, seed=0, relevance=None, spec=SPEC):
    """Return a random linear policy whose action depends on the query and every dense feature."""
    fusion, rng = Fusion(settings), np.random.default_rng(seed)
    features, actions = Features(spec, settings.objectives), fusion.actions.weights
    tensors = {
        "missing_value": np.float32(-1),
        "projection": rng.normal(size=(len(features.columns), len(actions))).astype(np.float32),
        "last_axis": np.array([1]),
        "frequencies": rng.random(len(actions), np.float32),
        "actions": actions,
    }
    model = onnx.parser.parse_model(_GRAPH)
    for name, tensor in tensors.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(tensor), name))
    return Bundle.from_graph(model.SerializeToString(), run_id, fusion, features, relevance)


def create_lake(directory, settings=SHOP, relevance=None):
    """Write a lake with the runs "first" and "second", neither promoted, and return its path."""
    manifest = Manifest(
        objectives=settings.objectives, settings={"fusion": settings.model_dump(mode="json")}
    )
    manifest.write(str(directory))
    for seed, run_id in enumerate(("first", "second")):
        add_run(directory, create_bundle(run_id, settings, seed, relevance))
    return directory


def add_run(lake, bundle):
    registry, run_id = Registry(lake), bundle.manifest.run_id
    bundle.write(registry.get_bundle_path(run_id))
    header = RunHeader(run_id=run_id, policy=True).model_dump(mode="json")
    storage.write_json(registry.get_run_path(run_id, "run.json"), header)


def add_run_with_objectives(lake, run_id, objectives, relevance=None):
    """Write a run that fuses `objectives` linearly."""
    settings = FusionSettings(
        objectives=objectives,
        production_weights=range(1, len(objectives) + 1),
        transforms=dict.fromkeys(objectives, "linear"),
    )
    add_run(lake, create_bundle(run_id, settings, relevance=relevance, spec=FeatureSpec()))


def set_served(lake, promoted=None, canary=None, holdback_share=0.0, canary_share=0.3):
    """Write the promotion state, and return its Allocation or None."""
    arms = []
    if holdback_share:
        arms.append(Arm(name="holdback", model=PRODUCTION, salt="h", threshold=holdback_share))
    if canary:
        arms.append(Arm(name="canary", model=canary, salt="c", threshold=canary_share))
    allocation = Allocation(
        allocation_id=f"{promoted}/{canary}/{holdback_share}/{canary_share}",
        default_model=promoted or PRODUCTION,
        arms=arms,
    )
    served = [Registry(lake).read_promotion_state().production, promoted]
    state = PromotionState(
        served=list(filter(None, served)), allocation=allocation if arms else None
    )
    Registry(lake).save_promotion_state(state)
    return state.allocation
