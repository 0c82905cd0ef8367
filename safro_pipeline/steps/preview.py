"""`label --dry-run`: show how the first rows of each input are parsed, and write nothing."""

from collections.abc import Iterator, Sequence
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

from etl.ingest.parser import ParsedBatch
from etl.ingest.planning import IngestPlan, plan_inputs
from etl.ingest.statistics import InputStatistics, check_statistics, merge_statistics
from etl.jobs.examples.readiness import MAX_SAMPLE_SIZE
from safro.errors import InputError
from safro_pipeline.context import StepContext
from safro_pipeline.steps.readiness import preview_readiness

_MAX_DELTA_ROWS = 10_000
_SHOWN_ROW_COUNT = 5
_MAX_VALUE_CHARS = 100


def preview_inputs(
    context: StepContext,
    logs: Sequence[str],
    feedback: Sequence[str],
    activity: Sequence[str],
) -> str:
    """Return the text of the preview. Only a Delta input starts Spark.

    Raises:
        LogFormatError: `safro label` would refuse these rows.
    """
    if not (logs or feedback or activity):
        raise InputError("--dry-run needs a file to read.")
    context.lake.check_inputs([*logs, *feedback, *activity])
    manifest, settings = context.published, context.settings
    objectives = [
        *settings.fusion.objectives,
        *(manifest.objectives if manifest else ()),
        *settings.feedback,
    ]
    plan = plan_inputs(logs, feedback, activity, settings.input, settings.timezone, objectives)
    batches, truncated_inputs = _read_sample(context, plan)
    statistics = merge_statistics(batch.statistics for batch in batches)
    check_statistics(statistics, settings.input)

    lines = [] if statistics else ["The input holds no rows."]
    for name, totals in statistics.items():
        rows = pa.concat_tables(batch.rows for batch in batches if batch.input_name == name)
        lines += _describe_input(name, totals, rows)
        if name == "log":
            is_sample = name in truncated_inputs
            lines += [*preview_readiness(context, rows, totals.objectives, is_sample), ""]
    return "\n".join([*lines, "Nothing was written."])


def _read_sample(context: StepContext, plan: IngestPlan) -> tuple[list[ParsedBatch], set[str]]:
    """Return the first batches of each input, and the names of the inputs that may have more."""
    batches: list[ParsedBatch] = []
    sizes: dict[str, int] = {}
    truncated_inputs = set()

    def add_batches(input_name: str, source: Iterator[ParsedBatch]) -> None:
        while input_name not in truncated_inputs and (batch := next(source, None)):
            batches.append(batch)
            sizes[input_name] = sizes.get(input_name, 0) + _measure_batch(batch)
            if sizes[input_name] >= MAX_SAMPLE_SIZE:
                truncated_inputs.add(input_name)

    for split in plan.splits:
        add_batches(split.parser.input_type.name, split.read(is_sample=True))
    for delta_input in plan.delta_inputs:
        from etl.ingest.frames import load_delta_input

        spark = context.open_spark([each.location for each in plan.delta_inputs])
        frame, parser = load_delta_input(spark, delta_input)
        rows = frame.limit(_MAX_DELTA_ROWS).toArrow()
        add_batches(parser.input_type.name, parser.parse_table(rows))
        if len(rows) == _MAX_DELTA_ROWS:
            truncated_inputs.add(parser.input_type.name)
    return batches, truncated_inputs


def _measure_batch(batch: ParsedBatch) -> int:
    size = len(batch.rows) + len(batch.rejects)
    if batch.input_name == "log":
        size += pc.sum(pc.list_value_length(batch.rows["item_ids"])).as_py() or 0
    return size


def _describe_input(name: str, totals: InputStatistics, rows: pa.Table) -> list[str]:
    distinct_count = rows.group_by(["row_hash", "ts"]).aggregate([]).num_rows
    rejected = ", ".join(f"{reason} {count:,}" for reason, count in totals.rejected.items())
    lines = [
        f"{name}: of the first {totals.row_count:,} rows, {distinct_count:,} are usable and "
        f"distinct; rejected: {rejected or 'none'}"
    ]
    if totals.objectives:
        lines.append(f"objectives with scores: {', '.join(totals.objectives)}")
    order = pc.sort_indices(rows, [("ts", "ascending"), ("row_hash", "ascending")])
    shown = rows.take(order[:_SHOWN_ROW_COUNT]).drop_columns(["clock_us", "row_hash"])
    for row in shown.to_pylist(maps_as_pydicts="strict"):
        lines.append("")
        for column, value in row.items():
            if value is not None:
                text = value.isoformat() if isinstance(value, date) else repr(value)
                lines.append(f"  {column:<10} {text[:_MAX_VALUE_CHARS]}")
    return [*lines, ""]
