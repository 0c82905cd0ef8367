"""Temporary files that carry a job's rows to the tasks of a later job, by day.

They are Arrow IPC files in the lake's staging directory, which the transaction deletes.
"""

import json
import uuid
from collections.abc import Iterable, Mapping
from datetime import date

import pyarrow as pa

from etl.tables.data_files import open_output_stream
from safro.lake import layout, storage


def write_staged_results[Day: date | None](lake: str, rows_by_day: Mapping[Day, pa.Table]) -> str:
    """Write tables that share a schema to one file, and return its location."""
    location = storage.join_path(lake, layout.STAGING_DIRECTORY, f"{uuid.uuid4().hex}.arrow")
    batches = [
        (str(day), batch)
        for day, rows in rows_by_day.items()
        for batch in rows.combine_chunks().to_batches()
    ]
    schema = batches[0][1].schema.with_metadata({"days": json.dumps([day for day, _ in batches])})
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with (
        open_output_stream(location) as stream,
        pa.ipc.new_file(stream, schema, options=options) as writer,
    ):
        for _, batch in batches:
            writer.write_batch(batch)
    return location


def read_staged_results(locations: Iterable[str], day: date | None) -> pa.Table | None:
    """Return the rows that the files at `locations` hold for `day`, or None if there are none."""
    batches, options = [], pa.ipc.IpcReadOptions(use_threads=False)
    for location in locations:
        filesystem, path = storage.open_filesystem(location)
        with filesystem.open_input_file(path) as file:
            reader = pa.ipc.open_file(file, options=options)
            days = json.loads(reader.schema.metadata[b"days"])
            batches += [reader.get_batch(n) for n, text in enumerate(days) if text == str(day)]
    return pa.Table.from_batches(batches).combine_chunks() if batches else None
