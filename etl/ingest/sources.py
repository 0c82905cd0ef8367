"""Dividing input files into parts that tasks can read independently, and reading those parts."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa

from etl.ingest.columns import ArrowColumn, JsonColumn, SchemaPath, SourceColumn
from etl.ingest.delimited import DelimitedReader
from etl.ingest.dialect import Dialect, count_evidence, decide_dialect
from etl.ingest.fields import ColumnMapping
from etl.ingest.files import InputFile, parse_partition_values
from etl.ingest.json_lines import decode_block
from etl.ingest.layout import Layout, detect_layout
from etl.ingest.parquet import MAX_BATCH_ROWS, open_parquet, read_row_groups
from etl.ingest.parser import SourceBatch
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

    @property
    @abstractmethod
    def schema_key(self) -> Hashable:
        """Equal for parts that have the same columns; None if the format has no schema."""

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
    row_groups: tuple[int, ...]
    schema: pa.Schema

    @property
    def schema_key(self) -> Hashable:
        return str(self.schema), tuple(parse_partition_values(self.location))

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
    section: str

    @property
    def schema_key(self) -> Hashable:
        return self.layout.names, tuple(parse_partition_values(self.location))

    def read_batches(
        self, select_columns: ColumnSelector, is_sample: bool = False
    ) -> Iterator[SourceBatch]:
        schema = pa.schema([(name, pa.string()) for name in self.layout.names])
        indices = sorted({path[0] for path in select_columns(schema)}) or [0]
        reader = DelimitedReader(self.layout, self.dialect, indices)
        advice = (
            "A line has more fields than the header, or an unclosed quotation mark. "
            f"Check {self.section}.separator and {self.section}.quoting."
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

    @property
    def schema_key(self) -> Hashable:
        return None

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
    file: InputFile,
    settings: FileSettings,
    required: ColumnMapping,
    section: str,
    split_bytes: int = SPLIT_BYTES,
) -> Sequence[FilePart]:
    """Return parts of about `split_bytes` that together hold each row of `file` once."""
    if file.format == "parquet":
        return _divide_parquet(file, split_bytes)
    whole = [(file.size_bytes, TextRange(file.location, settings.encoding))]
    ranges = whole
    if not file.is_compressed and settings.encoding == "utf-8" and "\n" in file.head:
        ranges = _divide_text(file, split_bytes)
    if file.format in ("jsonl", "ubi"):
        if re.match(r"\s*(\{[ \t]*[\r\n]|\[(?![^\r\n]*\]\s*$))", file.head, re.MULTILINE):
            raise LogFormatError(
                f"{file.location} is not JSON Lines, which has one object per line. "
                "Convert it, for example with `jq -c`."
            )
        options = settings.decimal or ".", file.format == "ubi"
        return [JsonPart(file.location, size, text_range, *options) for size, text_range in ranges]

    layout = detect_layout(file, settings, required, section)
    evidence = Counter[str]()
    if settings.quoting is not False or settings.escapes is None:
        with ThreadPoolExecutor(_SCAN_THREAD_COUNT) as pool:
            evidence = sum(pool.map(lambda pair: count_evidence(pair[1], layout), ranges), evidence)
    dialect = decide_dialect(evidence, layout, settings)
    return [
        DelimitedPart(file.location, size, text_range, layout, dialect, section)
        for size, text_range in (whole if dialect.has_multiline_fields else ranges)
    ]


def _divide_text(file: InputFile, split_bytes: int) -> list[tuple[int, TextRange]]:
    count = -(-file.size_bytes // split_bytes)
    starts = [file.size_bytes * index // count for index in range(count)]
    return [
        (file.size_bytes // count, TextRange(file.location, start=start, end=end))
        for start, end in zip(starts, [*starts[1:], None], strict=True)
    ]


def _divide_parquet(file: InputFile, split_bytes: int) -> list[FilePart]:
    with open_parquet(file.location) as parquet:
        metadata, schema = parquet.metadata, parquet.schema_arrow.remove_metadata()
    groups: list[list[int]] = [[]]
    sizes = [0]
    for index in range(metadata.num_row_groups):
        size = file.size_bytes * metadata.row_group(index).num_rows // max(metadata.num_rows, 1)
        if sizes[-1] and sizes[-1] + size > split_bytes:
            groups.append([])
            sizes.append(0)
        groups[-1].append(index)
        sizes[-1] += size
    return [
        ParquetPart(file.location, size, tuple(row_groups), schema)
        for size, row_groups in zip(sizes, groups, strict=True)
    ]
