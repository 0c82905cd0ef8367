"""Writing a deployment to a directory, for `Ranker.from_bundle` and for ports."""

from safro.bundle import (
    GRAPH_FILE,
    MANIFEST_FILE,
    Bundle,
    build_manifest,
    read_manifest,
    write_manifest,
)
from safro.bundle_examples import EXAMPLES_FILE, build_examples
from safro.deployment import ARMS_DIRECTORY, Deployment, get_arm_directory
from safro.errors import InputError
from safro.lake import storage


def export_deployment(deployment: Deployment, directory: str) -> None:
    """Write the default model to `directory` and each other arm to `directory`/arms/MODEL.

    The top manifest is replaced after the files that it names, so a reader gets the old
    deployment, the new one, or a checksum error that the next reload clears.
    """
    directories = {
        model: get_arm_directory(directory, model)
        for model in deployment.policies
        if model != deployment.default_model
    }
    for target in (directory, *directories.values()):
        _check_replaceable(target)
    examples = [example.model_dump(mode="json") for example in build_examples(deployment)]
    previous_arms = _list_exported_arms(directory)
    for model, arm_directory in directories.items():
        _write_policy(deployment, model, arm_directory)
    _write_policy(deployment, deployment.default_model, directory)
    storage.write_json(storage.join_path(directory, EXAMPLES_FILE), examples)
    for model in previous_arms - set(directories):
        arm_directory = get_arm_directory(directory, model)
        for name in (MANIFEST_FILE, GRAPH_FILE):
            storage.delete_path(storage.join_path(arm_directory, name))
        _delete_empty_directory(arm_directory)
    _delete_empty_directory(storage.join_path(directory, ARMS_DIRECTORY))


def _write_policy(deployment: Deployment, model: str, directory: str) -> None:
    policy, graph_location = deployment.policies[model], storage.join_path(directory, GRAPH_FILE)
    graph = policy.graph if isinstance(policy, Bundle) else None
    explorer = deployment.explorers[model]
    manifest = build_manifest(model, graph, policy.fusion, policy.features, explorer)
    if model == deployment.default_model:
        manifest.allocation = deployment.allocation
        manifest.score_layouts = deployment.score_reader.layouts
    if graph is not None:
        storage.write_bytes(graph_location, graph)
    write_manifest(directory, manifest)
    if graph is None:
        storage.delete_path(graph_location)  # a model that was rolled back must not stay loadable


def _check_replaceable(directory: str) -> None:
    """Raise InputError if `directory` has a bundle's file names but no bundle."""
    names = set(storage.list_names(directory)) & {MANIFEST_FILE, EXAMPLES_FILE, GRAPH_FILE}
    # A graph with a damaged manifest is a bundle to repair.
    if not names or {MANIFEST_FILE, GRAPH_FILE} <= names:
        return
    try:
        read_manifest(directory)
    except InputError:
        raise InputError(
            f"{directory} holds {', '.join(sorted(names))}, which is not part of a bundle and "
            "would be replaced. Name another directory."
        ) from None


def _list_exported_arms(directory: str) -> set[str]:
    try:
        manifest = read_manifest(directory)
    except InputError:
        return set()
    return set(manifest.allocation.models) - {manifest.run_id} if manifest.allocation else set()


def _delete_empty_directory(directory: str) -> None:
    if storage.path_exists(directory) and not storage.walk_files(directory):
        storage.delete_path(directory)
