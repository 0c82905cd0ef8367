"""Small files in a lake, on a local disk or an object store. A location is a path or a URI."""

import json
import os
import re
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safro.errors import InputError
from safro.lake import s3

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo, FileSystem

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_SCHEME_ALIASES = {"s3a": "s3", "abfs": "abfss"}
_REMOTE_LOCATION = re.compile(
    r"((s3|gs)://[^/]+|abfss://[^/@]+@[^/.]+\.dfs\.core\.windows\.net)(/|$)"
)


def resolve_location(location: str | os.PathLike[str]) -> str:
    """Return the canonical form: an absolute path, or a URI with no trailing slash."""
    text = os.fspath(location)
    if match := _SCHEME.match(text):
        scheme, text = match[1].lower(), text[match.end() :]
        uri = f"{_SCHEME_ALIASES.get(scheme, scheme)}://{text.rstrip('/')}"
        if _REMOTE_LOCATION.match(uri):
            return uri
        if scheme != "file":
            raise InputError(
                f"Cannot use {os.fspath(location)}: a location must be a local path, "
                "s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or "
                "abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PREFIX."
            )
    return os.path.abspath(os.path.expanduser(text))


def get_scheme(location: str) -> str:
    """Return "s3", "gs", "abfss" or "file" for a resolved location."""
    return match[1] if (match := _SCHEME.match(location)) else "file"


def is_remote(location: str) -> bool:
    """Return whether a resolved location is on an object store."""
    return get_scheme(location) != "file"


def join_path(location: str, *names: str) -> str:
    """Return `location` with `names` appended as path segments."""
    return "/".join([location.rstrip("/"), *names])


def open_filesystem(location: str) -> tuple[FileSystem, str]:
    """Return an Arrow file system, and the location's path within it."""
    from pyarrow.fs import LocalFileSystem, PyFileSystem

    location = resolve_location(location)
    if not is_remote(location):
        return LocalFileSystem(), location
    scheme, path = location.split("://", 1)
    if scheme == "s3":
        return s3.create_filesystem(s3.resolve_identity()), path
    from safro.lake.object_store import ObjectStoreHandler

    return PyFileSystem(ObjectStoreHandler(scheme)), path


def get_delta_options(location: str) -> dict[str, str]:
    """Return the options with which deltalake and obstore reach `location`.

    Both find Azure's and Google's credentials themselves, but know no AWS profiles.
    """
    return s3.resolve_identity().to_object_store_options() if get_scheme(location) == "s3" else {}


def path_exists(location: str) -> bool:
    """Return whether a file or directory exists at `location`."""
    if not is_remote(location := resolve_location(location)):
        return os.path.exists(location)  # `status` and serving need not import pyarrow
    from pyarrow.fs import FileType

    store, path = open_filesystem(location)
    return store.get_file_info(path).type != FileType.NotFound


def read_bytes(location: str) -> bytes:
    """Return a file's content, or raise FileNotFoundError."""
    if not is_remote(location := resolve_location(location)):
        return Path(location).read_bytes()
    store, path = open_filesystem(location)
    with store.open_input_stream(path, compression=None) as stream:
        return stream.read()


def write_bytes(location: str, content: bytes) -> None:
    """Replace a file atomically: a reader sees either the old content or the new."""
    store, path = open_filesystem(location)
    if is_remote(resolve_location(location)):
        with store.open_output_stream(path, compression=None) as stream:
            stream.write(content)
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read_json(location: str) -> Any:
    """Return the parsed content of a JSON file."""
    return json.loads(read_bytes(location))


def write_json(location: str, value: Any) -> None:
    """Replace a file atomically with `value` as JSON."""
    write_bytes(location, json.dumps(value, indent=1, ensure_ascii=False).encode())


def list_names(location: str) -> list[str]:
    """Return the sorted names in a directory, without hidden ones; [] if it does not exist."""
    if is_remote(location := resolve_location(location)):
        from pyarrow.fs import FileSelector

        store, path = open_filesystem(location)
        entries = store.get_file_info(FileSelector(path, allow_not_found=True))
        names = [entry.base_name for entry in entries]
    else:
        names = os.listdir(location) if os.path.exists(location) else []
    return sorted(name for name in names if not name.startswith("."))


def walk_files(location: str) -> list[tuple[str, FileInfo]]:
    """Return the location and metadata of every file below a directory."""
    from pyarrow.fs import FileSelector

    store, path = open_filesystem(location)
    entries = store.get_file_info(FileSelector(path, allow_not_found=True, recursive=True))
    return [(location + entry.path.removeprefix(path), entry) for entry in entries if entry.is_file]


def delete_path(location: str) -> None:
    """Delete a file, or a directory recursively, if it exists."""
    from pyarrow.fs import FileType

    store, path = open_filesystem(location)
    file_type = store.get_file_info(path).type
    if file_type == FileType.Directory:
        store.delete_dir(path)
    elif file_type == FileType.File:
        store.delete_file(path)


def delete_files(locations: Iterable[str]) -> None:
    """Delete files concurrently, and the local directories that they leave empty."""
    locations = list(locations)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(_delete_file, locations))
    directories = {os.path.dirname(location) for location in locations if not is_remote(location)}
    for directory in sorted(directories, reverse=True):
        with suppress(OSError):  # not empty
            os.rmdir(directory)


def _delete_file(location: str) -> None:
    store, path = open_filesystem(location)
    with suppress(FileNotFoundError):
        store.delete_file(path)
