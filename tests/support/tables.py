"""Building rows of a lake's tables."""

import pyarrow as pa


def build_rows(table, rows):
    """Return dicts as an Arrow table in the table's schema. A missing column is null."""
    return pa.Table.from_pylist(rows, table.arrow_schema)
