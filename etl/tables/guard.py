"""Refusing to write where a lake would overwrite its own history or mix with other files."""

import errno
from collections.abc import Iterable
from pathlib import Path

from etl.schemas import ALL_TABLES, Table
from etl.tables.ownership import identify_table, is_delta_file, is_staged_file, list_content_files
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
    elif any(identify_table(storage.join_path(lake, n)) for n in layout.TABLE_NAMES if n in names):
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
    conflicts = [
        t.name for t in ALL_TABLES if t.name in unpublished and _has_foreign_files(lake, t)
    ]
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


def check_hard_links(lake: str) -> None:
    """Raise LakeStateError if the directory `lake` cannot have the link that a commit makes."""
    link = Path(lake, ".link_test")
    link.unlink(missing_ok=True)
    try:
        link.hardlink_to(Path(lake, ".lock"))
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EMLINK):
            raise
        raise LakeStateError(
            f"{lake} is on a file system with no hard links, which a Delta commit needs. Nothing "
            "was changed. Give --lake the URI of the object store, or a directory on another disk."
        ) from None
    link.unlink()


def _has_foreign_files(lake: str, table: Table) -> bool:
    location = storage.join_path(lake, table.name)
    try:
        files, is_own = list_content_files(location), identify_table(location)
    except NotADirectoryError:
        return True
    return is_own is False or not all(
        is_staged_file(file) or (is_own and is_delta_file(location, table, file)) for file in files
    )
