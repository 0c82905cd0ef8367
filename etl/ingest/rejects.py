"""Building rows of the `rejects` table."""

from collections.abc import Mapping, Sequence

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from etl.ingest.arrays import INVALID_BYTES, NESTED_VALUE
from etl.ingest.row_hash import complete_rows
from etl.schemas import EVENTS, REJECTS, Table

CONTENT_COLUMNS = ("user_id", "query", "search_id", "item_id")
_MAX_CONTENT_CHARS = 2000


def build_rejects(
    table: Table,
    rows: pa.Table,
    reasons: pa.Array | str,
    details: Mapping[str, Sequence[str | None]] | None = None,
    malformed_lines: Sequence[str] = (),
) -> pa.Table:
    """Return the rejects for `rows` of `table`, followed by those for `malformed_lines`.

    A row's `content` is a JSON object of its ids, its query and its `details`.
    """
    values = {
        name: pc.utf8_slice_codeunits(rows[name], 0, _MAX_CONTENT_CHARS).to_pylist()
        for name in table.columns
        if name in CONTENT_COLUMNS
    } | dict(details or {})
    objects = [
        msgspec.json.encode({n: v for n, v in zip(values, row, strict=True) if v is not None})
        for row in zip(*values.values(), strict=True)
    ]
    content = pa.array([*objects, *malformed_lines], pa.string())
    parsed = rows.select(["user_id", "ts", "day", "clock_us"]).append_column(
        "reason", pa.repeat(reasons, len(rows)) if isinstance(reasons, str) else reasons
    )
    unparsed = pa.table({"reason": pa.repeat("malformed", len(malformed_lines))})
    rejects = pa.concat_tables([parsed, unparsed], promote_options="default")
    content = pc.utf8_slice_codeunits(content, 0, _MAX_CONTENT_CHARS)
    content = pc.replace_substring_regex(content, f"[{INVALID_BYTES}{NESTED_VALUE}]", "\ufffd")
    source = pa.repeat("log" if table == EVENTS else table.name, len(rejects))
    rejects = rejects.append_column("content", content).append_column("source", source)
    return complete_rows(REJECTS, rejects)
