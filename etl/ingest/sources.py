"""Dividing input files into parts that tasks can read independently, and reading those parts."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from etl.ingest.columns import ArrowColumn, JsonColumn, SchemaPath, SourceColumn
from etl.ingest.delimited import DelimitedReader
from etl.ingest.dialect import Dialect, count_line_forms, decide_dialect
from etl.ingest.files import InputFile, parse_partition_values
from etl.ingest.json_lines import decode_block
from etl.ingest.layout import Layout, detect_layout
from etl.ingest.parquet import MAX_BATCH_ROWS, open_parquet, read_row_groups
from etl.ingest.parser import RowParser, SourceBatch
from etl.ingest.text import BLOCK_BYTES, TextRange, read_blocks
from etl.ingest.ubi import unwrap_documents
from etl.settings import FileSettings
from safro.errors import LogFormatError

SPLIT_BYTES = 32 << 20
_SCAN_THREAD_COUNT = 4
_SAMPLE_BYTES, _SAMPLE_ROWS = 128 << 10, 1000

# Returns the columns of a schema that must be read.
ColumnSelector = Callable[[pa.Schema], Collection[SchemaPath]]


@dataclass(frozen=True)
class FilePart(ABC):
    """A picklable range of one file."""

    location: str
    size_bytes: int
    schema_key: Hashable  # equal for parts that have the same columns; None if there is no schema

    @abstractmethod
    def read_batches(
        self, select_columns: ColumnSelector, is_sample: bool = False
    ) -> Iterator[SourceBatch]:
        """Yield the rows in batches of bounded size, which are small if `is_sample`."""

    def _add_partition_columns(self, root: SourceColumn) -> list[SourceColumn]:
        values = parse_partition_values(self.location)
        columns = {
            name: pa.repeat(pa.scalar(value, pa.string()), len(root))
            for name, value in values.items()
            if name not in root.keys
        }
        return (
            [root, ArrowColumn(pa.record_batch(columns).to_struct_array())] if columns else [root]
        )


@dataclass(frozen=True)
class ParquetPart(FilePart):
    row_groups: Sequence[int]
    schema: pa.Schema

    def read_batches(
        self, select_columns: ColumnSelector, is_sample: bool = False
    ) -> Iterator[SourceBatch]:
        max_rows = _SAMPLE_ROWS if is_sample else MAX_BATCH_ROWS
        used_paths = select_columns(self.schema)
        with open_parquet(self.location) as file:
            for batch in read_row_groups(file, self.row_groups, used_paths, max_rows):
                yield SourceBatch(self._add_partition_columns(ArrowColumn(batch.to_struct_array())))


@dataclass(frozen=True)
class DelimitedPart(FilePart):
    text_range: TextRange
    layout: Layout
    dialect: Dialect

    def read_batches(
        self, select_columns: ColumnSelector, is_sample: bool = False
    ) -> Iterator[SourceBatch]:
        schema = pa.schema([(name, pa.string()) for name in self.layout.names])
        indices = sorted({path[0] for path in select_columns(schema)}) or [0]
        reader = DelimitedReader(self.layout, self.dialect, indices)
        advice = (
            "A line has more fields than the header, or an unclosed quotation mark. "
            f"Check {self.layout.section}.separator and {self.layout.section}.quoting."
        )
        block_bytes = _SAMPLE_BYTES if is_sample else BLOCK_BYTES
        for batch, malformed_lines in reader.read_batches(self.text_range, block_bytes):
            roots = self._add_partition_columns(ArrowColumn(batch.to_struct_array()))
            yield SourceBatch(roots, malformed_lines, advice, self.layout.decimal_mark)


@dataclass(frozen=True)
class JsonPart(FilePart):
    text_range: TextRange
    decimal_mark: str
    is_ubi: bool

    def read_batches(
        self, select_columns: ColumnSelector, is_sample: bool = False
    ) -> Iterator[SourceBatch]:
        block_bytes = _SAMPLE_BYTES if is_sample else BLOCK_BYTES
        for block in read_blocks(self.text_range, block_bytes, splits_objects=True):
            decoded = decode_block(block)
            objects = unwrap_documents(decoded.objects) if self.is_ubi else decoded.objects
            yield SourceBatch(
                self._add_partition_columns(JsonColumn(objects)),
                decoded.malformed_lines,
                f"Invalid JSON syntax: {decoded.syntax_error}.",
                self.decimal_mark,
            )


def divide_file(
    file: InputFile, settings: FileSettings, parser: RowParser, split_bytes: int = SPLIT_BYTES
) -> Sequence[FilePart]:
    """Return parts of about `split_bytes` that together hold each row of `file` once."""
    if file.format == "parquet":
        return _divide_parquet(file, split_bytes)
    is_seekable = not file.is_compressed and settings.encoding == "utf-8"
    # A file that is still growing is read only to the end of the line that it has now reached.
    whole = TextRange(file.location, settings.encoding, 0, file.size_bytes if is_seekable else None)
    count = -(-file.size_bytes // split_bytes) if is_seekable and "\n" in file.head else 1
    size = file.size_bytes // count
    bounds = [*(size * index for index in range(count)), whole.end]
    ranges = [replace(whole, start=start or 0, end=end) for start, end in pairwise(bounds)]
    if file.format in ("jsonl", "ubi"):
        if re.match(r"\s*(\{[ \t]*[\r\n]|\[(?![^\r\n]*\]\s*$))", file.head, re.MULTILINE):
            raise LogFormatError(
                f"{file.location} is not JSON Lines, which has one object per line. "
                "Convert it, for example with `jq -c`."
            )
        options = settings.decimal or ".", file.format == "ubi"
        return [JsonPart(file.location, size, None, each, *options) for each in ranges]

    layout = detect_layout(file, settings, parser)
    counts = Counter[str]()
    if settings.quoting is not False or settings.escapes is None:
        with ThreadPoolExecutor(_SCAN_THREAD_COUNT) as pool:
            counts = sum(pool.map(lambda each: count_line_forms(each, layout), ranges), counts)
    dialect = decide_dialect(counts, layout, settings)
    schema_key = layout.names, tuple(parse_partition_values(file.location))
    if dialect.has_multiline_fields:
        ranges, size = [whole], file.size_bytes
    return [DelimitedPart(file.location, size, schema_key, r, layout, dialect) for r in ranges]


def _divide_parquet(file: InputFile, split_bytes: int) -> list[FilePart]:
    with open_parquet(file.location) as parquet:
        metadata, schema = parquet.metadata, parquet.schema_arrow.remove_metadata()
    schema_key = str(schema), tuple(parse_partition_values(file.location))
    count = max(min(-(-file.size_bytes // split_bytes), metadata.num_row_groups), 1)
    return [
        ParquetPart(file.location, file.size_bytes // count, schema_key, groups.tolist(), schema)
        for groups in np.array_split(np.arange(metadata.num_row_groups), count)
    ]
