"""Temporary files that carry the kernel's drafts from partitions of users to tasks by day."""

import uuid
from collections.abc import Mapping, Sequence
from datetime import date
from typing import NamedTuple

import pyarrow as pa

from etl.tables.data_files import open_output_stream
from safro.lake import layout, storage


class DraftChunk(NamedTuple):
    """One record batch of an Arrow IPC file: the drafts of one day and one partition."""

    day: date
    location: str
    batch_index: int
    byte_count: int


def write_drafts(lake: str, drafts_by_day: Mapping[date, pa.Table]) -> list[DraftChunk]:
    """Write one file to the lake's staging directory, and return its chunks."""
    location = storage.join_path(lake, layout.STAGING_DIRECTORY, f"{uuid.uuid4().hex}.arrow")
    schema = next(iter(drafts_by_day.values())).schema
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    chunks: list[DraftChunk] = []
    with (
        open_output_stream(location) as stream,
        pa.ipc.new_file(stream, schema, options=options) as writer,
    ):
        for day, drafts in drafts_by_day.items():
            for batch in drafts.combine_chunks().to_batches():
                writer.write_batch(batch)
                chunks.append(DraftChunk(day, location, len(chunks), batch.nbytes))
    return chunks


def read_drafts(chunks: Sequence[DraftChunk]) -> pa.Table:
    """Return the concatenation of `chunks`."""
    batches, options = [], pa.ipc.IpcReadOptions(use_threads=False)
    for chunk in chunks:
        filesystem, path = storage.open_filesystem(chunk.location)
        with filesystem.open_input_file(path) as file:
            batches.append(pa.ipc.open_file(file, options=options).get_batch(chunk.batch_index))
    return pa.Table.from_batches(batches).combine_chunks()


def delete_drafts(lake: str) -> None:
    """Delete all draft files, including those of failed tasks. The caller holds the lake's lock."""
    storage.delete_path(storage.join_path(lake, layout.STAGING_DIRECTORY))
