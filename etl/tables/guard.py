"""Refusing to write where a lake would overwrite its own history or mix with other files."""

from collections.abc import Iterable

from etl.tables.ownership import scan_table_directory
from safro.errors import LakeStateError
from safro.lake import layout, storage
from safro.lake.manifest import Manifest


def check_no_history(lake: str) -> None:
    """Raise LakeStateError if `lake`, which has no manifest, once had one."""
    names = storage.list_names(lake)
    if layout.FIRST_RUN_MARKER in names or layout.MANIFEST_FILE in names:
        return  # the manifest exists if a concurrent first run has just published it
    manifest_path = storage.join_path(lake, layout.MANIFEST_FILE)
    if layout.MANIFEST_BACKUP_FILE in names:
        remedy = f"To recover, copy {storage.join_path(lake, layout.MANIFEST_BACKUP_FILE)} to it."
    elif any(_is_own_table(storage.join_path(lake, n)) for n in layout.TABLE_NAMES if n in names):
        remedy = (
            "To recover, restore it from a backup, or label the source logs into a new lake and "
            "repeat every `safro forget` there (see docs/runbook.md)."
        )
    else:
        return
    raise LakeStateError(
        f"{manifest_path} is missing, but the lake has tables. Nothing was changed. {remedy}"
    )


def check_no_foreign_files(lake: str, manifest: Manifest | None) -> None:
    """Raise LakeStateError if a name that SaFRO has yet to write holds someone else's files."""
    names = set(storage.list_names(lake))
    unpublished = names.intersection(layout.TABLE_NAMES) - set(manifest.tables if manifest else ())
    conflicts = [name for name in unpublished if _has_foreign_files(storage.join_path(lake, name))]
    if manifest is None and layout.FIRST_RUN_MARKER not in names:
        conflicts += names.intersection(layout.OUTPUT_NAMES)
    if conflicts:
        raise LakeStateError(
            f"{lake} cannot be written as a lake: {', '.join(sorted(conflicts))} in it was not "
            "written by SaFRO, which needs that name. Nothing was changed. "
            "Move it, or give --lake a directory of its own."
        )


def check_inputs(lake: str, inputs: Iterable[str]) -> None:
    """Raise LakeStateError if an input is inside one of the lake's table directories."""
    for location in map(storage.resolve_location, inputs):
        for name in layout.TABLE_NAMES:
            if f"{location}/".startswith(storage.join_path(lake, name, "")):
                raise LakeStateError(
                    f"The input {location} is inside the lake's table `{name}`. "
                    "Move it, or give --lake a directory of its own."
                )


def _has_foreign_files(location: str) -> bool:
    try:
        directory = scan_table_directory(location)
    except NotADirectoryError:
        return True
    return directory.is_foreign_table or bool(directory.foreign_files)


def _is_own_table(location: str) -> bool:
    has_log = storage.path_exists(storage.join_path(location, layout.DELTA_LOG))
    return has_log and not scan_table_directory(location).is_foreign_table
