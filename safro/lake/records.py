"""Reading a JSON file that carries a format version."""

from pydantic import BaseModel

from safro.errors import CorruptFileError, UnsupportedFormatError
from safro.lake import storage


def read_record[Record: BaseModel](
    record_type: type[Record], location: str, newest_format: int
) -> Record | None:
    """Return the validated record at `location`, or None if the file does not exist."""
    if not storage.path_exists(location):
        return None
    try:
        stored = storage.read_json(location)
        version = int(stored["format_version"])
        if version <= newest_format:
            return record_type.model_validate(stored)
    except ValueError, KeyError, TypeError:
        raise CorruptFileError(f"{location} is damaged, or was not written by SaFRO.") from None
    raise UnsupportedFormatError(
        f"{location} has format version {version}, and this SaFRO reads up to {newest_format}. "
        "Upgrade SaFRO."
    )
