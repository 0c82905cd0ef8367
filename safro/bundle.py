"""The two policies that can be served, and their files: an ONNX graph and a manifest, no pickle."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from safro.assignment import PRODUCTION
from safro.bundle_manifest import BUNDLE_FORMAT, BundleManifest
from safro.context import Context
from safro.errors import CorruptFileError, ModelNotFoundError
from safro.exploration import UNIFORM_SHARE, Explorer, RelevanceConstraint
from safro.features import Features, FeatureSpec
from safro.fusion import Fusion
from safro.fusion_settings import FusionSettings
from safro.lake import storage
from safro.lake.records import read_record

GRAPH_FILE = "policy.onnx"
MANIFEST_FILE = "manifest.json"


class Policy(Protocol):
    """Maps requests to fusion weights."""

    fusion: Fusion
    features: Features
    explorer: Explorer

    def choose_weights(
        self,
        queries: Sequence[str],
        contexts: Sequence[Context],
        histories: np.ndarray | None,
        terms: np.ndarray,
    ) -> np.ndarray:
        """Return the greedy weights [requests, m], for `terms` [requests, n, m]."""


class FixedWeights:
    """The policy that serves `production_weights` for every request, and explores uniformly."""

    def __init__(self, settings: FusionSettings) -> None:
        self.fusion = Fusion(settings)
        self.features = Features(FeatureSpec(), settings.objectives)
        self.explorer = Explorer(self.fusion)
        self._weights = np.array([settings.production_weights])

    def choose_weights(
        self,
        queries: Sequence[str],
        contexts: Sequence[Context],
        histories: np.ndarray | None,
        terms: np.ndarray,
    ) -> np.ndarray:
        return self._weights.repeat(len(queries), axis=0)

    def choose_request_weights(
        self, query: str, context: Context, history: list[float], terms: np.ndarray
    ) -> np.ndarray:
        """Return `choose_weights` of one request: [m]."""
        return self._weights[0].copy()


class Bundle:
    """A trained policy, run by ONNX Runtime."""

    def __init__(self, manifest: BundleManifest, graph: bytes) -> None:
        self.manifest = manifest
        self.graph = graph
        self.fusion = Fusion(manifest.fusion)
        self.features = Features(manifest.features, self.fusion.objectives)
        self.explorer = Explorer(self.fusion, manifest.uniform_share, manifest.relevance)
        self._session = _create_session(graph)

    @classmethod
    def from_graph(
        cls,
        graph: bytes,
        run_id: str,
        fusion: Fusion,
        features: Features,
        relevance: RelevanceConstraint | None = None,
    ) -> Bundle:
        """Return a new model's bundle, which explores locally and respects `relevance`."""
        explorer = Explorer(fusion, UNIFORM_SHARE, relevance)
        return cls(build_manifest(run_id, graph, fusion, features, explorer), graph)

    @classmethod
    def read(cls, directory: str) -> Bundle:
        """Return the trained model in `directory`."""
        return cls.from_manifest(read_manifest(directory), directory)

    @classmethod
    def from_manifest(cls, manifest: BundleManifest, directory: str) -> Bundle:
        """Return the model of `manifest`, after a checksum and one inference of its graph."""
        location = storage.join_path(directory, GRAPH_FILE)
        if not storage.path_exists(location):
            raise ModelNotFoundError(f"There is no bundle at {directory}: {GRAPH_FILE} is missing.")
        graph = storage.read_bytes(location)
        if hashlib.sha256(graph).hexdigest() != manifest.sha256:
            raise CorruptFileError(f"{location} is damaged: its SHA-256 is not the manifest's.")
        try:
            bundle = cls(manifest, graph)
            terms = np.zeros((1, 1, len(manifest.fusion.objectives)))
            bundle.choose_weights([""], [], None, terms).reshape(terms.shape)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base
            raise CorruptFileError(f"The bundle at {directory} is damaged: {error}") from error
        return bundle

    def write(self, directory: str) -> None:
        """Write the graph and then the manifest, each atomically."""
        storage.write_bytes(storage.join_path(directory, GRAPH_FILE), self.graph)
        write_manifest(directory, self.manifest)

    def encode_inputs(
        self,
        queries: Sequence[str],
        contexts: Sequence[Context],
        histories: np.ndarray | None,
        terms: np.ndarray,
    ) -> dict[str, np.ndarray]:
        """Return the graph's inputs: `characters` [b, length] and `numbers` [b, columns]."""
        return {
            "characters": self.features.encode_queries(queries),
            "numbers": self.features.encode_dense_features(histories, contexts, terms),
        }

    def choose_weights(
        self,
        queries: Sequence[str],
        contexts: Sequence[Context],
        histories: np.ndarray | None,
        terms: np.ndarray,
    ) -> np.ndarray:
        inputs = self.encode_inputs(queries, contexts, histories, terms)
        return self._session.run(["weights"], inputs, None)[0]

    def choose_request_weights(
        self, query: str, context: Context, history: list[float], terms: np.ndarray
    ) -> np.ndarray:
        """Return `choose_weights` of one request: [m], for a flat `context` and `terms` [n, m]."""
        inputs = {
            "characters": self.features.encode_queries([query]),
            "numbers": self.features.encode_request(history, context, terms),
        }
        return self._session.run(["weights"], inputs, None)[0][0]


def build_manifest(
    run_id: str, graph: bytes | None, fusion: Fusion, features: Features, explorer: Explorer
) -> BundleManifest:
    """Return the manifest of a policy. `graph` is None for the production weights."""
    return BundleManifest(
        run_id=run_id,
        sha256=None if graph is None else hashlib.sha256(graph).hexdigest(),
        fusion=fusion.settings,
        features=features.spec,
        columns=features.columns,
        uniform_share=explorer.uniform_share,
        relevance=explorer.relevance,
        actions=fusion.actions.weights.tolist(),
        neighbors=[np.flatnonzero(row).tolist() for row in fusion.actions.neighbors],
    )


def read_manifest(directory: str) -> BundleManifest:
    """Return the manifest in `directory`, or raise ModelNotFoundError."""
    location = storage.join_path(directory, MANIFEST_FILE)
    manifest = read_record(BundleManifest, location, BUNDLE_FORMAT)
    if manifest is None:
        raise ModelNotFoundError(f"There is no bundle at {directory}. `safro bundle` writes one.")
    if manifest.sha256 is None and manifest.run_id != PRODUCTION:
        raise CorruptFileError(f"{location} is damaged: run {manifest.run_id} has no sha256.")
    return manifest


def write_manifest(directory: str, manifest: BundleManifest) -> None:
    """Replace the manifest in `directory` atomically."""
    location = storage.join_path(directory, MANIFEST_FILE)
    storage.write_json(location, manifest.model_dump(mode="json"))


@lru_cache(maxsize=4)  # so that polling for a new model does not compile unchanged graphs
def _create_session(graph: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the caller parallelises over requests
    # The native session checks its inputs too, and its Python wrapper adds 5% to a request.
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])._sess
