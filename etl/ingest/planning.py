"""Planning the reading of a run's inputs, on the driver and without a JVM.

The start of each split is parsed here, so that most mistakes are reported before Spark starts.
"""

import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice

import pyarrow as pa

from etl.days import DAY_US
from etl.ingest.columns import ArrowColumn
from etl.ingest.fields import FieldResolver, create_missing_columns_error, find_similar_path
from etl.ingest.files import group_delta_files, inspect_file, list_files
from etl.ingest.parser import ParsedBatch, RowParser, SourceBatch
from etl.ingest.payloads import FEEDBACK_INPUT, INPUT_TYPES, LOG_INPUT, InputType
from etl.ingest.sources import SPLIT_BYTES, FilePart, ParquetPart, divide_file
from etl.ingest.statistics import InputStatistics, check_statistics, merge_statistics
from etl.ingest.time_inference import AmbiguousTimeError, infer_pattern
from etl.ingest.timestamps import TimeFormat
from etl.ingest.ubi import UBI_ACTIONS, UbiParser
from etl.settings import USUAL_OBJECTIVES, FileSettings, InputSettings
from safro.errors import LogFormatError

_THREAD_COUNT = 8
_MAX_SAMPLED_SPLITS = 64  # per schema
_MAX_PROBED_BATCHES = 16  # read in search of a required JSON key that the samples lack
_FEEDBACK_KEY_COLUMNS = ("user_id", "ts", "search_id", "item_id", "event_id")


@dataclass(frozen=True)
class Split:
    """A picklable unit of work: part of a file, and its parser."""

    part: FilePart
    parser: RowParser

    @property
    def size_bytes(self) -> int:
        return self.part.size_bytes

    def read(self, is_sample: bool = False) -> Iterator[ParsedBatch]:
        """Yield the parsed batches. A LogFormatError is not raised but put in the statistics."""
        try:
            for batch in self.part.read_batches(self.parser.find_used_paths, is_sample):
                yield from self.parser.parse_batches(batch)
        except LogFormatError as error:
            yield self.parser.create_failed_batch(error)


@dataclass(frozen=True)
class DeltaInput:
    """A Delta table, or the live rows of some of its files. `etl.ingest.frames` loads it."""

    location: str
    file_locations: tuple[str, ...]  # empty for the whole table
    parser: RowParser


@dataclass
class IngestPlan:
    """Everything that a run must read."""

    splits: list[Split] = field(default_factory=list)
    delta_inputs: list[DeltaInput] = field(default_factory=list)
    objectives: list[str] = field(default_factory=list)  # that have scores in the samples


def plan_inputs(
    logs: Sequence[str],
    feedback: Sequence[str],
    activity: Sequence[str],
    settings: InputSettings,
    timezone: str,
    objectives: Sequence[str],
    split_bytes: int = SPLIT_BYTES,
) -> IngestPlan:
    """Return the splits and Delta tables at the given paths. `objectives` are those known so far.

    Raises:
        LogFormatError: A path matches nothing, or a file is unreadable or lacks a column.
    """
    patterns = {"log": logs, "feedback": feedback, "activity": activity}
    if settings.format == "ubi":
        patterns |= {"log": [*logs, *feedback], "feedback": []}
    plan = IngestPlan()
    for input_name, input_patterns in patterns.items():
        parser = create_input_parser(
            input_name, settings, timezone, [*objectives, *plan.objectives]
        )
        file_settings = _get_file_settings(settings, input_name)
        share = settings.max_unreadable_share
        part = plan_input(input_patterns, file_settings, parser, share, split_bytes)
        plan.splits += part.splits
        plan.delta_inputs += part.delta_inputs
        plan.objectives += part.objectives
        if input_name == "log" and feedback:
            plan.objectives += [
                name for each in part.delta_inputs for name in _list_delta_objectives(each)
            ]
    return plan


def plan_input(
    patterns: Iterable[str],
    settings: FileSettings,
    parser: RowParser,
    max_unreadable_share: float,
    split_bytes: int = SPLIT_BYTES,
) -> IngestPlan:
    """Return the plan of one input, with `parser` adapted to samples of its files."""
    locations = sorted({location for pattern in patterns for location in list_files(pattern)})
    delta_files, locations = group_delta_files(locations)
    section = parser.input_type.section

    def divide_location(location: str) -> Sequence[FilePart]:
        file = inspect_file(location, settings, section)
        if file and file.format == "delta":
            delta_files[location] = []
        elif file:
            return divide_file(file, settings, replace(parser, source_name=location), split_bytes)
        return []

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        parts = [part for parts in pool.map(divide_location, locations) for part in parts]
    parser, objectives = _adapt_parser(parser, parts, max_unreadable_share)
    return IngestPlan(
        [Split(part, replace(parser, source_name=part.location)) for part in parts],
        [
            DeltaInput(location, tuple(files), replace(parser, source_name=location))
            for location, files in sorted(delta_files.items())
        ],
        objectives,
    )


def create_input_parser(
    input_name: str, settings: InputSettings, timezone: str, objectives: Sequence[str] = ()
) -> RowParser:
    """Return the parser of the log, feedback or activity, before any file has been sampled."""
    file_settings = _get_file_settings(settings, input_name)
    parser = create_parser(INPUT_TYPES[input_name], file_settings, timezone, settings.anonymous_ids)
    mapped = [name for name in settings.feedback.columns if name not in _FEEDBACK_KEY_COLUMNS]
    defaults = UBI_ACTIONS if file_settings.format == "ubi" else [*mapped, *USUAL_OBJECTIVES]
    return replace(parser, objectives=tuple(dict.fromkeys([*objectives, *defaults])))


def create_parser(
    input_type: InputType, settings: FileSettings, timezone: str, anonymous_ids: Sequence[str]
) -> RowParser:
    """Return a parser that knows no objectives."""
    return (UbiParser if settings.format == "ubi" and input_type == LOG_INPUT else RowParser)(
        input_type,
        f"The {input_type.name}",
        settings.column_paths,
        TimeFormat(timezone, settings.time_format, allows_dates=input_type.allows_dates),
        max_time_us=time.time_ns() // 1000 + DAY_US,
        objectives=(),
        anonymous_ids=tuple(anonymous_ids),
    )


def _list_delta_objectives(delta_input: DeltaInput) -> list[str]:
    """Return the objectives in a Delta table's schema, which the feedback may have columns for."""
    from safro.lake.delta_files import open_delta_table

    schema = pa.schema(open_delta_table(delta_input.location).schema().to_arrow())
    batch = SourceBatch([ArrowColumn(pa.nulls(0, pa.struct(schema)))])
    parsed = next(delta_input.parser.parse_batches(batch))
    return list(parsed.statistics[parsed.input_name].scored_row_counts)


def _get_file_settings(settings: InputSettings, input_name: str) -> FileSettings:
    return settings if input_name == "log" else getattr(settings, input_name)


def require_columns(parser: RowParser, resolved_names: set[str], source_paths: list[str]) -> None:
    """Raise LogFormatError unless the required columns, and for feedback an objective, exist."""
    if missing := [name for name in parser.required_paths if name not in resolved_names]:
        raise _create_mapping_error(parser, missing, source_paths)
    if _lacks_feedback(parser, resolved_names):
        raise LogFormatError(
            f"{parser.source_name} has no column for any objective "
            f"({', '.join(parser.objectives)}). Its columns are: {', '.join(source_paths)}. "
            "Map one: --set input.feedback.columns.click=..."
        )


def require_mapped_columns(
    parser: RowParser, resolved_names: set[str], source_paths: list[str]
) -> None:
    """Raise LogFormatError if a mapped column is absent but one with a similar name exists.

    Absence alone is no error, since older files may lack a column. `search_id` is the exception.
    """
    mapped_paths = {path for paths in parser.mapping.values() for path in paths}
    unmapped = [p for p in source_paths if mapped_paths.isdisjoint((p, p.partition(".")[2]))]
    for name, paths in parser.mapping.items():
        is_absent = paths and name not in resolved_names
        if is_absent and (name == "search_id" or find_similar_path(paths[0], unmapped)):
            raise _create_mapping_error(parser, [name], source_paths)


def _create_mapping_error(
    parser: RowParser, missing: list[str], source_paths: list[str]
) -> LogFormatError:
    names = [*parser.input_type.required_columns, *missing]
    expected = {name: parser.mapping.get(name, [name]) for name in names}
    section = parser.input_type.section
    return create_missing_columns_error(
        parser.source_name, expected, missing, source_paths, section
    )


def _adapt_parser(
    parser: RowParser, parts: list[FilePart], max_unreadable_share: float
) -> tuple[RowParser, list[str]]:
    """Return the parser with the time pattern and objectives of the samples, and the latter."""
    groups: dict[Hashable, list[Split]] = {}
    for part in parts:
        split = Split(part, replace(parser, source_name=part.location))
        groups.setdefault(part.schema_key, []).append(split)
    group_samples = [_sample_group(splits) for splits in groups.values()]
    samples = [sample for group in group_samples for sample in group]
    resolved_names = {name for _, sample in samples for name in sample.resolved_names}
    has_rows = any(sample.row_count for _, sample in samples)
    if has_rows and not isinstance(parser, UbiParser) and parser.mapping.keys() - resolved_names:
        paths = [path for splits in groups.values() for path in _list_paths(splits[0].part)]
        first_parser = replace(parser, source_name=parts[0].location)
        require_mapped_columns(first_parser, resolved_names, list(dict.fromkeys(paths)))

    unparsed_samples = [
        (split, sample)
        for split, sample in samples
        if sample.rejected["unreadable_time"] > max_unreadable_share * sample.row_count
    ]
    if unparsed_samples and not parser.time_format.pattern:
        pattern = _infer_time_pattern(unparsed_samples, parser, max_unreadable_share)
        parser = replace(parser, time_format=replace(parser.time_format, inferred_pattern=pattern))
    scored = [
        name
        for split, sample in samples
        for name in (sample.scored_row_counts if split.part.schema_key else sample.objectives)
    ]
    scored = list(dict.fromkeys(scored))
    return replace(parser, objectives=tuple(dict.fromkeys([*parser.objectives, *scored]))), scored


def _sample_group(splits: list[Split]) -> list[tuple[Split, InputStatistics]]:
    """Parse the start of splits that share a schema, and check that it has the required columns."""
    first = splits[0]
    samples = [(first, _read_statistics(first, 1, is_sample=True))]
    # Further Parquet files can only add dates from which to infer a time pattern.
    if not (isinstance(first.part, ParquetPart) and samples[0][1].days):
        step = -(-len(splits) // _MAX_SAMPLED_SPLITS)
        samples += [(s, _read_statistics(s, 1, is_sample=True)) for s in splits[step::step]]
    totals = InputStatistics(first.parser.input_type.section, first.part.location)
    for _, sample in samples:
        totals.update(sample)
    if first.part.schema_key is None and _lacks_columns(first.parser, totals.resolved_names):
        totals.update(_read_statistics(first, _MAX_PROBED_BATCHES))
        samples[0][1].resolved_names |= totals.resolved_names
    if totals.error:
        raise LogFormatError(totals.error)
    if totals.row_count and _lacks_columns(first.parser, totals.resolved_names):
        if totals.rejected["malformed"] * 2 > totals.row_count:  # then the syntax is the cause
            check_statistics({first.parser.input_type.name: totals}, InputSettings())
        require_columns(first.parser, totals.resolved_names, _list_paths(first.part))
    return samples


def _lacks_columns(parser: RowParser, resolved_names: set[str]) -> bool:
    """Return whether a column is absent that `require_columns` or the mapping insists on."""
    required = {*parser.required_paths, *(["search_id"] if parser.mapping.get("search_id") else [])}
    return not required <= resolved_names or _lacks_feedback(parser, resolved_names)


def _lacks_feedback(parser: RowParser, resolved_names: set[str]) -> bool:
    return parser.input_type == FEEDBACK_INPUT and resolved_names.isdisjoint(parser.objectives)


def _read_statistics(split: Split, batch_count: int, is_sample: bool = False) -> InputStatistics:
    input_type = split.parser.input_type
    batches = islice(split.read(is_sample), batch_count)
    merged = merge_statistics(batch.statistics for batch in batches)
    return merged.get(input_type.name) or InputStatistics(input_type.section, split.part.location)


def _list_paths(part: FilePart) -> list[str]:
    """Return the paths of all the fields in a part's first batch, used or not."""
    batches = part.read_batches(lambda schema: [(i,) for i in range(len(schema))], is_sample=True)
    return [
        path
        for batch in islice(batches, 1)
        for path in FieldResolver(batch.roots, {}, part.location).list_paths()
    ]


def _infer_time_pattern(
    unparsed_samples: list[tuple[Split, InputStatistics]],
    parser: RowParser,
    max_unreadable_share: float,
) -> str | None:
    """If the samples are ambiguous, the splits are read on until a date decides."""
    section, timezone = parser.input_type.section, parser.time_format.timezone
    totals = InputStatistics(section, parser.source_name)
    for _, sample in unparsed_samples:
        totals.update(sample)
    try:
        return infer_pattern(totals.time_samples.values(), timezone, section)
    except AmbiguousTimeError as error:
        ambiguity = error
    complete = InputStatistics(section, parser.source_name)
    for batch in (batch for split, _ in unparsed_samples for batch in split.read()):
        sample_count = len(totals.time_samples)
        for statistics in batch.statistics.values():
            totals.update(statistics)
            complete.update(statistics)
        try:
            if len(totals.time_samples) > sample_count:
                return infer_pattern(totals.time_samples.values(), timezone, section)
        except AmbiguousTimeError:
            continue
    if complete.rejected["unreadable_time"] > max_unreadable_share * complete.row_count:
        raise ambiguity
    return None
