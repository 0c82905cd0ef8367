"""Reading the assignment table of an A/B test with the log's readers and id rules."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from etl.ingest.arrays import to_mask
from etl.ingest.payloads import InputType, Payload, PayloadSource
from etl.ingest.planning import create_parser, plan_input
from etl.ingest.statistics import check_statistics, merge_statistics
from etl.schemas import ACTIVITY, Table
from etl.settings import FileSettings, InputSettings
from safro.errors import LogFormatError
from safro.identity import normalize_user_ids

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_ASSIGNMENTS = Table("assignments", {"arm": "string", **ACTIVITY.columns}, key=("user_id",))


def _extract_assignment(source: PayloadSource) -> Payload:
    """Placeholder users are kept here, to tell them from rows that lack a user."""
    columns = {name: source.fields.read_ids(name, null_markers=()) for name in ("user_id", "arm")}
    return Payload(
        columns, {f"no_{name}": to_mask(values.is_null()) for name, values in columns.items()}
    )


_ASSIGNMENTS_INPUT = InputType(
    "assignments",
    _ASSIGNMENTS,
    "experiment.assignments",
    ("user_id", "arm"),
    _extract_assignment,
    time_column="exposed_at",
    allows_dates=True,
)


def read_assignment_rows(
    patterns: Sequence[str],
    settings: FileSettings,
    timezone: str,
    anonymous_ids: Sequence[str],
    get_spark: Callable[[str], SparkSession],
) -> pa.Table:
    """Return `user_id`, `arm` and `exposed_at` (null if absent) of every row, repeats included.

    Rows of placeholder users are left out. `get_spark` is called with the location of each Delta
    table; other formats need no JVM.

    Raises:
        LogFormatError: A column is missing, or any row is unreadable or lacks a user or an arm.
    """
    parser = create_parser(_ASSIGNMENTS_INPUT, settings, timezone, anonymous_ids)
    plan = plan_input(patterns, settings, parser, max_unreadable_share=0)
    batches = [batch for split in plan.splits for batch in split.read()]
    for delta_input in plan.delta_inputs:
        from etl.ingest.frames import load_delta_input

        frame, parser = load_delta_input(get_spark(delta_input.location), delta_input)
        batches += parser.parse_table(frame.toArrow())
    statistics = merge_statistics(batch.statistics for batch in batches)
    check_statistics(statistics, InputSettings())
    for totals in statistics.values():
        if totals.rejected:
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in totals.rejected.items())
            raise LogFormatError(
                f"{totals.rejected.total():,} rows of the assignments are unreadable or lack a "
                f"user or an arm ({reasons})."
            )
    rows = pa.concat_tables([_ASSIGNMENTS.arrow_schema.empty_table(), *(b.rows for b in batches)])
    rows = rows.filter(normalize_user_ids(rows["user_id"], anonymous_ids).is_valid())
    return rows.select(["user_id", "arm", "ts"]).rename_columns({"ts": "exposed_at"})
