"""obstore's client for each cloud, and an Arrow file system over it for Azure and Google.

obstore and deltalake wrap the same Rust library, so they find the same credentials. Arrow's own
clients for those two clouds cannot be given that identity and keep it refreshed.
"""

import io
import os
import re
from collections.abc import Buffer, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NoReturn

import obstore
import pyarrow as pa
from obstore.exceptions import BaseError
from obstore.store import ObjectStore, from_url
from pyarrow.fs import FileInfo, FileSelector, FileSystemHandler, FileType

from safro.errors import SettingsError, TransientError
from safro.lake import storage


def open_object_store(location: str) -> tuple[ObjectStore, str]:
    """Return the client of a remote location's bucket or container, and the location's key."""
    if _get_first_pid() != os.getpid():  # a request would wait for ever on the parent's threads
        raise SettingsError(
            f"Cannot reach {location} from a process that was forked after its parent used the "
            "object store. Load the Ranker after the fork, or start processes with spawn."
        )
    scheme, _, bucket, key = f"{location}/".split("/", 3)
    options = frozenset(storage.get_delta_options(location).items())
    variables = frozenset(
        (name, os.environ[name]) for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))
    )
    return _create_store(f"{scheme}//{bucket}", options, variables), key.rstrip("/")


@cache
def _get_first_pid() -> int:
    return os.getpid()


@lru_cache
def _create_store(
    url: str, options: frozenset[tuple[str, str]], variables: frozenset[tuple[str, str]]
) -> ObjectStore:
    """The client is shared, with its connections and tokens. `variables` is only a cache key."""
    config: Any = dict(options)
    client_options: Any = {"allow_http": config.pop("allow_http")} if config else None
    return from_url(url, config=config, client_options=client_options)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise a failed request as the exception that its HTTP status means."""
    try:
        yield
    except FileNotFoundError:
        raise
    except (BaseError, OSError) as error:
        message = str(error).partition("\n\nDebug source")[0]
        if re.search(r"status code: 404", message):
            raise FileNotFoundError(message) from None
        if re.search(r"status code: 40[013]", message):
            raise PermissionError(message) from None
        raise TransientError(message) from None


@dataclass
class ObjectStoreHandler(FileSystemHandler):
    """Paths are URIs without `scheme`. A directory is the common prefix of some keys."""

    scheme: str

    def get_type_name(self) -> str:
        return self.scheme

    def normalize_path(self, path: str) -> str:
        return path

    @_translate_errors()
    def get_file_info(self, paths: list[str]) -> list[FileInfo]:
        return [self._get_info(path) for path in paths]

    @_translate_errors()
    def get_file_info_selector(self, selector: FileSelector) -> list[FileInfo]:
        """A recursive listing has files only, and a missing directory is empty."""
        store, key = self._open_store(selector.base_dir)
        bucket = selector.base_dir.partition("/")[0]
        prefixes: Sequence[str] = ()
        if selector.recursive:
            objects = store.list(key).collect()
        else:
            listing = store.list_with_delimiter(key)
            objects, prefixes = listing["objects"], listing["common_prefixes"]
        # Hadoop marks a directory with an empty object "NAME/", which is listed as "NAME".
        files = [item for item in objects if item["size"] or _find_object(store, item["path"])]
        return [
            *(_to_file_info(f"{bucket}/{item['path']}", item) for item in files),
            *(FileInfo(f"{bucket}/{prefix}", FileType.Directory) for prefix in prefixes),
        ]

    @_translate_errors()
    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(_ObjectReader(*self._open_store(path)), mode="r")

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        return pa.PythonFile(_ObjectWriter(*self._open_store(path)), mode="w")

    @_translate_errors()
    def delete_file(self, path: str) -> None:
        obstore.delete(*self._open_store(path))

    @_translate_errors()
    def delete_dir(self, path: str) -> None:
        store, key = self._open_store(path)
        entries = self.get_file_info_selector(FileSelector(path))
        store.delete([f"{key}/{entry.base_name}" for entry in entries if entry.is_file])
        for directory in (entry for entry in entries if not entry.is_file):
            self.delete_dir(directory.path)
        with suppress(FileNotFoundError):  # only Azure's hierarchical namespace stores directories
            store.delete(key)

    def _refuse_operation(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError

    create_dir = delete_dir_contents = delete_root_dir_contents = _refuse_operation
    move = copy_file = open_append_stream = _refuse_operation

    def _open_store(self, path: str) -> tuple[ObjectStore, str]:
        return open_object_store(f"{self.scheme}://{path}")

    def _get_info(self, path: str) -> FileInfo:
        store, key = self._open_store(path)
        if key and (metadata := _find_object(store, key)):
            return _to_file_info(path, metadata)
        has_objects = next(store.list(key, chunk_size=1), None)
        return FileInfo(path, FileType.Directory if has_objects else FileType.NotFound)


class _ObjectReader(io.RawIOBase):
    def __init__(self, store: ObjectStore, key: str) -> None:
        self._file = obstore.open_reader(store, key)

    def readable(self) -> bool:
        return True

    @_translate_errors()
    def read(self, size: int = -1) -> bytes:
        return bytes(self._file.read(None if size < 0 else size))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()


class _ObjectWriter(io.RawIOBase):
    """The object appears, whole, when the file is closed."""

    def __init__(self, store: ObjectStore, key: str) -> None:
        self._file = obstore.open_writer(store, key)

    def writable(self) -> bool:
        return True

    @_translate_errors()
    def write(self, content: Buffer) -> int:
        return self._file.write(bytes(content))

    @_translate_errors()
    def close(self) -> None:
        if not self.closed:
            super().close()
            self._file.close()


def _find_object(store: ObjectStore, key: str) -> Mapping[str, Any] | None:
    try:
        return store.head(key)
    except FileNotFoundError:
        return None


def _to_file_info(path: str, metadata: Mapping[str, Any]) -> FileInfo:
    return FileInfo(path, FileType.File, size=metadata["size"], mtime=metadata["last_modified"])
