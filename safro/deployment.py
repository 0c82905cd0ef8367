"""What a Ranker serves at one moment, read from a lake, a bundle or fixed weights."""

from collections.abc import Iterable, Mapping

from safro.assignment import PRODUCTION, Allocation
from safro.bundle import Bundle, FixedWeights, read_manifest
from safro.bundle_manifest import BundleManifest
from safro.errors import CorruptFileError, ModelNotFoundError, SettingsError
from safro.exploration import Explorer
from safro.fusion_settings import FusionSettings
from safro.lake import storage
from safro.lake.manifest import Manifest
from safro.lake.registry import Registry
from safro.scores import Layout, ScoreReader

ARMS_DIRECTORY = "arms"


class Deployment:
    """The policies by model name, and the allocation of users to them. Never modified.

    The policies may have different objectives. `earlier_layouts` are those served before.
    """

    def __init__(
        self,
        default_model: str,
        policies: Mapping[str, Bundle | FixedWeights],
        allocation: Allocation | None = None,
        earlier_layouts: Iterable[Layout] = (),
    ) -> None:
        self.default_model, self.policies, self.allocation = default_model, policies, allocation
        default_policy = policies[default_model]
        layouts = [policy.fusion.objectives for policy in (default_policy, *policies.values())]
        self.score_reader = ScoreReader((*earlier_layouts, *layouts))
        self.objectives = tuple(dict.fromkeys(name for layout in layouts for name in layout))
        self.explorers = {
            model: _create_explorer(policy, default_policy.explorer)
            for model, policy in policies.items()
        }

    def with_layouts_of(self, previous: Deployment) -> Deployment:
        """Return a copy that reads every array as `previous` does."""
        layouts = (*previous.score_reader.layouts, *self.score_reader.layouts)
        return Deployment(self.default_model, self.policies, self.allocation, layouts)

    def assign_model(self, user_id: str | None) -> str:
        """Return the name of the model that serves `user_id`."""
        if self.allocation is None or user_id is None:
            return self.default_model
        return self.allocation.assign_model(user_id)

    def is_equivalent(self, other: Deployment) -> bool:
        """Return whether both serve every request alike."""
        return self._describe_contents() == other._describe_contents()

    def _describe_contents(self) -> tuple[object, ...]:
        contents = {
            model: policy.manifest.model_dump()
            if isinstance(policy, Bundle)
            else policy.fusion.settings.model_dump()
            for model, policy in self.policies.items()
        }
        return self.default_model, self.allocation, contents, self.score_reader.layouts


def read_lake_deployment(registry: Registry, model: str | None = None) -> Deployment:
    """Return what the lake's promotion state serves, or `model` alone if it is given."""
    Manifest.read(registry.lake)  # raises if there is no lake
    state, allocation = registry.read_promotion_state(), None
    if not model:
        model, allocation = state.promoted or PRODUCTION, state.allocation
    elif model != PRODUCTION:
        model = registry.get_trained_run(model).run_id
    models = allocation.models if allocation else (model,)
    policies: dict[str, Bundle | FixedWeights] = {}
    for name in models:
        if name != PRODUCTION:
            policies[name] = Bundle.read(registry.get_bundle_path(name))
            continue
        policies[name] = _create_production_policy(state.production)
    return Deployment(models[0], policies, allocation, state.score_layouts)


def read_bundle_deployment(directory: str) -> Deployment:
    """Return what `safro bundle` exported to `directory`."""
    manifest = read_manifest(directory)
    policies = {manifest.run_id: _read_policy(manifest, directory)}
    for model in manifest.allocation.models if manifest.allocation else ():
        if model not in policies:
            arm_directory = get_arm_directory(directory, model)
            policies[model] = _read_policy(read_manifest(arm_directory), arm_directory)
    return Deployment(manifest.run_id, policies, manifest.allocation, manifest.score_layouts)


def create_fixed_deployment(settings: FusionSettings) -> Deployment:
    """Return a deployment of `settings.production_weights`."""
    if not (settings.objectives and settings.production_weights):
        raise SettingsError(
            "To serve without a lake, set fusion.objectives and fusion.production_weights."
        )
    return Deployment(PRODUCTION, {PRODUCTION: FixedWeights(settings)})


def get_arm_directory(directory: str, model: str) -> str:
    """Return the directory of an exported bundle that holds the canary's or holdback's policy."""
    if "/" in model or model.startswith("."):
        raise CorruptFileError(f"The bundle at {directory} is damaged: {model!r} is no run id.")
    return storage.join_path(directory, ARMS_DIRECTORY, model)


def _create_explorer(policy: Bundle | FixedWeights, default_explorer: Explorer) -> Explorer:
    """Explore as the default model does, or the cheaper exploration would win a comparison."""
    relevance = default_explorer.relevance
    if relevance and relevance.objective not in policy.fusion.objectives:
        relevance = policy.explorer.relevance
    return Explorer(policy.fusion, default_explorer.uniform_share, relevance)


def _read_policy(manifest: BundleManifest, directory: str) -> Bundle | FixedWeights:
    if manifest.sha256 is None:
        return _create_production_policy(manifest.fusion)
    return Bundle.from_manifest(manifest, directory)


def _create_production_policy(settings: FusionSettings | None) -> FixedWeights:
    if not (settings and settings.production_weights):
        raise ModelNotFoundError(
            "No model is promoted and the production weights are unknown. Log `weights`, name "
            'fusion.production_weights on the next `safro label`, or load model="latest".'
        )
    return FixedWeights(settings)
