"""A lake's metadata: storage, manifest, model registry and locks."""
