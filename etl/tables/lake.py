"""A lake's location."""

import os
from collections.abc import Iterable

from etl.tables import guard
from safro.lake import storage
from safro.lake.manifest import Manifest
from safro.lake.registry import Registry


class Lake:
    """Holds no state but its location: each read returns what is published at that moment."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = storage.resolve_location(location)
        self.registry = Registry(self.location)

    def get_path(self, *names: str) -> str:
        """Return the location of a table or file in the lake."""
        return storage.join_path(self.location, *names)

    def find_manifest(self) -> Manifest | None:
        """Return the published manifest, or None if nothing was ever published.

        Raises LakeStateError if the manifest is missing from a lake that had one.
        """
        manifest = Manifest.find(self.location)
        if manifest is None:
            guard.check_no_history(self.location)
        return manifest

    def read_manifest(self) -> Manifest:
        """Return the published manifest, or raise LakeNotFoundError."""
        return self.find_manifest() or Manifest.read(self.location)

    def check_inputs(self, inputs: Iterable[str]) -> None:
        """Raise LakeStateError if an input is inside one of the lake's table directories."""
        guard.check_inputs(self.location, inputs)
