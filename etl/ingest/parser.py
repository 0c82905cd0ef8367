"""Parsing a batch of source rows into accepted rows, rejects and statistics."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import hash_strings
from etl.ingest.arrays import (
    INVALID_BYTES,
    NESTED_VALUE,
    coalesce_arrays,
    find_substring,
    format_text,
    to_mask,
)
from etl.ingest.columns import ArrowColumn, SchemaPath, SourceColumn
from etl.ingest.fields import ColumnMapping, FieldResolver
from etl.ingest.numbers import NumberParser
from etl.ingest.payloads import InputType, Payload, PayloadSource
from etl.ingest.rejects import CONTENT_COLUMNS, build_rejects
from etl.ingest.row_hash import complete_rows
from etl.ingest.statistics import (
    MAX_TIME_SAMPLES,
    IngestStatistics,
    InputStatistics,
    describe_unreadable_number,
    describe_unreadable_time,
)
from etl.ingest.timestamps import MISSING, ParsedTimes, TimeFormat, parse_times
from etl.ingest.zones import compute_day_numbers, convert_clock_to_instant
from etl.schemas import REJECTS, Table
from safro.errors import LogFormatError

_MAX_BATCH_ROWS = 131_072


@dataclass(frozen=True)
class SourceBatch:
    """Rows as a file holds them. The children of `roots` are the top-level fields."""

    roots: Sequence[SourceColumn]
    malformed_lines: Sequence[str] = ()  # lines that could not be split into fields
    malformed_advice: str = ""
    decimal_mark: str | None = None


@dataclass(frozen=True)
class ParsedBatch:
    """Every source row is in exactly one of `rows` and `rejects`. Duplicates are included."""

    input_type: InputType
    rows: pa.Table  # in `table.arrow_schema`
    rejects: pa.Table  # in `REJECTS.arrow_schema`
    statistics: IngestStatistics

    @property
    def input_name(self) -> str:
        return self.input_type.name

    @property
    def table(self) -> Table:
        return self.input_type.table


@dataclass(frozen=True)
class RowParser:
    """Parses the rows of one input. It is picklable, and does not depend on the file format."""

    input_type: InputType
    source_name: str  # for messages
    mapping: ColumnMapping
    time_format: TimeFormat
    max_time_us: int  # later times are rejected as `future_time`
    objectives: tuple[str, ...]  # the names that a column of feedback may have
    anonymous_ids: tuple[str, ...]

    @property
    def required_paths(self) -> ColumnMapping:
        return {name: self.mapping.get(name, [name]) for name in self.input_type.required_columns}

    def parse_table(self, rows: pa.Table | pa.RecordBatch) -> Iterator[ParsedBatch]:
        """Yield the parsed batches of any Arrow table. Errors are in their statistics."""
        table = pa.table(rows) if isinstance(rows, pa.RecordBatch) else rows
        try:
            for batch in table.to_batches(_MAX_BATCH_ROWS):
                yield from self.parse_batches(SourceBatch([ArrowColumn(batch.to_struct_array())]))
        except LogFormatError as error:
            yield self.create_failed_batch(error)

    def parse_batches(self, batch: SourceBatch) -> Iterator[ParsedBatch]:
        """Yield one parsed batch for each input that `batch` holds rows of.

        Raises:
            LogFormatError: The schema is ambiguous, or has an unusable type.
        """
        fields = FieldResolver(batch.roots, self.mapping, self.source_name)
        number_parser = NumberParser(batch.decimal_mark, fields.row_count)
        payload = self.input_type.extract_payload(
            PayloadSource(fields, number_parser, self.objectives, self.anonymous_ids)
        )
        time_columns, is_future, time_texts = self._parse_time_columns(fields)
        rejections = self._find_rejections(
            payload, number_parser, time_columns, is_future, time_texts
        )
        reasons = np.full(fields.row_count, -1, np.int8)
        for index, mask in reversed(list(enumerate(rejections.values()))):
            reasons[mask] = index
        is_accepted = reasons < 0

        columns = pa.table(payload.columns | time_columns)
        accepted = columns if is_accepted.all() else columns.filter(is_accepted)
        rejects = build_rejects(
            self.input_type.table,
            columns.filter(~is_accepted),
            pa.array(list(rejections)).take(reasons[~is_accepted]),
            {
                "ts": time_texts.filter(~is_accepted).to_pylist(),
                "unreadable_column": number_parser.unreadable_paths[~is_accepted].tolist(),
            },
            batch.malformed_lines,
        )

        statistics = self._create_statistics()
        statistics.days = _count_values(accepted["day"])
        statistics.reject_days = _count_values(rejects["day"])
        statistics.rejected = _count_values(rejects["reason"])
        for objective, mask in payload.scored_rows.items():
            statistics.scored_row_counts[objective] = int((mask & is_accepted).sum())
        statistics.itemless_score_count = payload.itemless_score_count
        for ids in payload.fallback_ids:
            statistics.add_fallback_hashes(hash_strings(ids.unique()).tolist())
        statistics.resolved_names = fields.resolved_names
        has_unreadable_time = reasons == list(rejections).index("unreadable_time")
        self._add_diagnoses(
            statistics, batch, number_parser, time_texts.filter(has_unreadable_time)
        )
        rows = complete_rows(self.input_type.table, accepted)
        yield ParsedBatch(self.input_type, rows, rejects, {self.input_type.name: statistics})

    def find_used_paths(self, schema: pa.Schema) -> dict[SchemaPath, bool]:
        """Return the columns of `schema` that parsing reads, and whether it reads numbers."""
        root = ArrowColumn(pa.nulls(0, pa.struct(schema)))
        list(self.parse_batches(SourceBatch([root])))
        return root.used_paths

    def create_failed_batch(self, error: LogFormatError) -> ParsedBatch:
        """Return an empty batch whose statistics make `check_statistics` raise `error`."""
        statistics = self._create_statistics()
        statistics.error = str(error)
        rows, rejects = (t.arrow_schema.empty_table() for t in (self.input_type.table, REJECTS))
        return ParsedBatch(self.input_type, rows, rejects, {self.input_type.name: statistics})

    def _create_statistics(self) -> InputStatistics:
        return InputStatistics(self.input_type.section, self.source_name)

    def _parse_time_columns(
        self, fields: FieldResolver
    ) -> tuple[dict[str, pa.Array], np.ndarray, pa.Array]:
        """Return the time columns, a mask of future times, and the text of the unusable times.

        A future time is not stored, so that it cannot add a day to the lake.
        """
        times = ParsedTimes.create_missing(fields.row_count)
        sources = [
            c.read_scalars(pa.string())
            for c in fields.find_scalar_columns(self.input_type.time_column)
        ]
        for values in sources:
            if pa.types.is_date(values.type) and not self.time_format.allows_dates:
                raise LogFormatError(f"ts in {self.source_name} holds dates with no time of day.")
            is_unread = times.microseconds == MISSING
            times.assign_rows(is_unread, parse_times(values.filter(is_unread), self.time_format))

        timezone = self.time_format.timezone
        instants = times.microseconds.copy()
        instants[times.is_clock] = convert_clock_to_instant(instants[times.is_clock], timezone)
        is_future = instants > self.max_time_us
        is_null = is_future | (instants == MISSING)
        days = np.zeros(fields.row_count, np.int32)
        days[~is_null] = compute_day_numbers(instants[~is_null], timezone)
        columns = {
            "ts": pa.array(instants, pa.timestamp("us", "UTC"), mask=is_null),
            "day": pa.array(days, pa.date32(), mask=is_null),
            "clock_us": pa.array(times.microseconds, mask=is_null | ~times.is_clock),
        }
        texts = [pa.nulls(fields.row_count, pa.string())]
        if is_null.any():
            indices = pa.array(np.arange(fields.row_count), mask=~is_null)
            texts += [_format_time(values.take(indices)) for values in sources]
        return columns, is_future, coalesce_arrays(texts)

    def _find_rejections(
        self,
        payload: Payload,
        number_parser: NumberParser,
        time_columns: dict[str, pa.Array],
        is_future: np.ndarray,
        time_texts: pa.Array,
    ) -> dict[str, np.ndarray]:
        """Return a row mask per reject reason, in order of precedence."""
        never = np.zeros(len(is_future), bool)
        texts = [payload.columns[name] for name in CONTENT_COLUMNS if name in payload.columns]
        is_malformed, has_invalid_bytes = (
            np.any([find_substring(values, marker) for values in texts], axis=0)
            for marker in (NESTED_VALUE, INVALID_BYTES)
        )
        is_required = "ts" in self.input_type.required_columns
        lacks_time = to_mask(time_columns["ts"].is_null() if is_required else time_texts.is_valid())
        # A row with no user or no query never fails a run, whatever its time is.
        is_unusable = payload.rejections.get("no_user", never) | payload.rejections.get(
            "empty_query", never
        )
        rejections = dict(payload.rejections)
        return {
            "malformed": is_malformed | rejections.pop("malformed", never),
            "bad_encoding": has_invalid_bytes,
            "unreadable_time": lacks_time & ~is_future & ~is_unusable,
            **rejections,
            "future_time": is_future,
            "unreadable_number": number_parser.is_unreadable,
        }

    def _add_diagnoses(
        self,
        statistics: InputStatistics,
        batch: SourceBatch,
        number_parser: NumberParser,
        unreadable_times: pa.Array,
    ) -> None:
        section = self.input_type.section
        texts = pc.utf8_slice_codeunits(unreadable_times.drop_null(), 0, 80).to_pylist()
        # One sample per date suffices: a single 13th shows whether the day comes first.
        samples = {text[:10]: text for text in texts}
        statistics.time_samples = dict(islice(samples.items(), MAX_TIME_SAMPLES))
        advice = {
            "malformed": (batch.malformed_advice if batch.malformed_lines else "")
            or f"An id or query is not a scalar, or results is not JSON. Check {section}.columns.",
            "bad_encoding": f"Set {section}.encoding=cp1252 (or utf-16, gbk, ...).",
            "unreadable_time": describe_unreadable_time(next(iter(texts), None), section),
            "unreadable_number": describe_unreadable_number(
                *number_parser.example or ("", ""), section
            ),
        }
        statistics.diagnoses = {
            reason: (self.source_name, text)
            for reason, text in advice.items()
            if statistics.rejected[reason]
        }


def _format_time(values: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(values.type):  # Arrow cannot look up zones for every year
        values = values.view(pa.timestamp(values.type.unit))
    texts = pc.utf8_trim_whitespace(format_text(values))
    return pc.if_else(pc.is_in(texts, pa.array(["", "NULL", "null", "NaT"])), None, texts)


def _count_values[Value: (str, date | None)](values: pa.ChunkedArray) -> Counter[Value]:
    distinct, counts = pc.value_counts(values).flatten()
    return Counter(dict(zip(distinct.to_pylist(), counts.to_pylist(), strict=True)))
