"""The users' features that the last `safro train` published, for `Ranker.rank(history=...)`."""

import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from safro.features import History
from safro.history import HISTORY_FEATURES
from safro.identity import normalize_user_id
from safro.lake import storage
from safro.lake.manifest import Manifest


class Histories(Mapping[str, History]):
    """Read-only, so threads may share it. `get` returns None for a new user."""

    def __init__(
        self, users: list[str], features: np.ndarray, names: Sequence[str] = HISTORY_FEATURES
    ) -> None:
        self._rows = dict(zip(users, range(len(users)), strict=True))
        self._features, self._names = features, names

    @classmethod
    def load(cls, lake: str | os.PathLike[str]) -> Histories:
        """Return every user's features, in memory. It is empty before the first `safro train`."""
        import pyarrow.parquet as pq

        from safro.lake.delta_files import list_data_files

        lake = storage.resolve_location(lake)
        manifest = Manifest.read(lake)
        version = manifest.tables.get("history")
        names = manifest.history_features
        users, parts = [], [np.empty((0, len(names)), np.float32)]
        location = storage.join_path(lake, "history")
        for file in [] if version is None else list_data_files(location, version):
            store, path = storage.open_filesystem(file.location)
            table = pq.ParquetFile(path, filesystem=store).read()
            users += table["user_id"].to_pylist()
            parts.append(np.column_stack([table[name].to_numpy() for name in names]))
        return cls(users, np.concatenate(parts), names)

    def __getitem__(self, user_id: str) -> History:
        row = self._rows.get(user_id)
        if row is None:
            row = self._rows[normalize_user_id(user_id) or user_id]
        return dict(zip(self._names, self._features[row].tolist(), strict=True))

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)
