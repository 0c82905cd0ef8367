"""Parsing input files as `safro label` does, in this process and without Spark."""

import json
import pickle
from typing import NamedTuple

import pyarrow as pa

from etl.ingest.payloads import INPUT_TYPES
from etl.ingest.planning import plan_inputs
from etl.ingest.sources import SPLIT_BYTES
from etl.ingest.statistics import InputStatistics, check_statistics, merge_statistics
from etl.schemas import REJECTS
from etl.settings import InputSettings


class ParsedInput(NamedTuple):
    rows: pa.Table
    rejects: pa.Table
    statistics: InputStatistics

    def list_values(self, *names):
        """Return the accepted rows as tuples of the named columns, or as values if there is one."""
        rows = self.rows.select(names).to_pylist(maps_as_pydicts="strict")
        return [row[names[0]] if len(names) == 1 else tuple(row.values()) for row in rows]


def parse_inputs(
    logs=(), feedback=(), activity=(), timezone="UTC", split_bytes=SPLIT_BYTES, **settings
):
    """Return each input by name, after checking that its statistics count every row."""
    settings = InputSettings(**settings)
    paths = [list(map(str, group)) for group in (logs, feedback, activity)]
    plan = plan_inputs(*paths, settings, timezone, (), split_bytes)
    splits = pickle.loads(pickle.dumps(plan.splits))
    batches = [batch for split in splits for batch in split.read()]
    statistics = merge_statistics(batch.statistics for batch in batches)
    check_statistics(statistics, settings)
    inputs = {}
    for name, totals in statistics.items():
        rows = pa.concat_tables(batch.rows for batch in batches if batch.input_name == name)
        rejects = pa.concat_tables(batch.rejects for batch in batches if batch.input_name == name)
        assert rows.schema == INPUT_TYPES[name].table.arrow_schema
        assert rejects.schema == REJECTS.arrow_schema
        assert (len(rows), len(rejects)) == (totals.days.total(), totals.rejected.total())
        rows.validate(full=True)
        rejects.validate(full=True)
        inputs[name] = ParsedInput(rows, rejects, totals)
    return inputs


def parse_log(path, **settings):
    return parse_inputs([path], **settings)["log"]


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)
