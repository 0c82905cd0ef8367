"""Which files one day of `examples` depends on, and reading that day's searches and requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import encode_values, hash_strings, to_integers
from etl.jobs.examples.history import HISTORY_COLUMNS, StagedUserFeatures, compute_history
from etl.jobs.examples.packing import pack_arrays
from etl.labels.requests import REQUEST_COLUMNS
from etl.schemas import EVENTS, LABELS, USER_DAYS
from etl.tables.data_files import iter_data_file, merge_batches, read_data_files, select_schema
from safro.lake.delta_files import DataFile

SEARCH_KEY = LABELS.key
_LABEL_COLUMNS = ("gap_s", "satisfaction", "reformulated", "quick_switch", "retained")
_READ_COLUMNS = (*SEARCH_KEY, "day", *_LABEL_COLUMNS, "automated")
# Of `LabelInputs.read_searches`.
SEARCH_SCHEMA = pa.schema(
    [*select_schema(LABELS, _READ_COLUMNS), ("key_hash", pa.uint64()), ("history", pa.binary())]
)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class LabelInputs:
    """The files that give the labels and the history features of the searches of `day`."""

    day: date
    label_files: Sequence[DataFile]
    user_day_files: Sequence[DataFile]
    user_features: StagedUserFeatures  # as of the last day of the history window

    def read_labels(self) -> pa.Table:
        """Return the day's labelled searches in training order, with a `key_hash` of SEARCH_KEY.

        The order is pseudo-random and depends only on the keys, so a prefix is a uniform sample.
        """
        labels = read_data_files(LABELS, self.label_files, _READ_COLUMNS)
        labels = labels.filter(pc.field("satisfaction").is_valid() & ~pc.field("automated"))
        labels = labels.append_column("key_hash", pa.array(_hash_search_keys(labels)))
        return labels.sort_by([(name, "ascending") for name in ("key_hash", *SEARCH_KEY)])

    def read_searches(self) -> pa.Table:
        """Return the result of `read_labels` with the packed `history` of each search's user."""
        labels = self.read_labels()
        users = labels["user_id"].combine_chunks().dictionary_encode()
        files = sorted(self.user_day_files, key=lambda file: file.partition["day"])
        user_days = merge_batches(
            rows for file in files for rows in iter_data_file(USER_DAYS, file, HISTORY_COLUMNS)
        )
        history = compute_history(users.dictionary, user_days, self.user_features.day)
        history = np.hstack([history, self.user_features.read_values(users.dictionary)])
        return labels.append_column("history", pack_arrays(history[users.indices.to_numpy()]))


@dataclass(frozen=True)
class EventKeys:
    """The REQUEST_COLUMNS of some events, stored once for the many rows of a flat request."""

    keys: pa.Table
    row_keys: np.ndarray  # [event rows]: indices into `keys`

    @classmethod
    def read_files(cls, files: Sequence[DataFile]) -> Self:
        """Return the keys of the rows of `files`, in order."""
        parts, row_keys = [select_schema(EVENTS, REQUEST_COLUMNS).empty_table()], [np.empty(0, int)]
        key_count = 0
        for file in files:
            for rows in iter_data_file(EVENTS, file, REQUEST_COLUMNS):
                _, first_rows, inverse = np.unique(
                    _encode_rows(rows), return_index=True, return_inverse=True
                )
                parts.append(rows.take(first_rows))
                row_keys.append(inverse + key_count)
                key_count += len(first_rows)
        return cls(pa.concat_tables(parts), np.concatenate(row_keys))


def find_searches(keys: pa.Table, searches: pa.Table) -> np.ndarray:
    """Return the index in `searches` of each row of `keys`, or -1. Both have SEARCH_KEY."""
    codes = _encode_rows(pa.concat_tables([searches.select(SEARCH_KEY), keys.select(SEARCH_KEY)]))
    indices = np.full(len(codes), -1)
    indices[codes[: searches.num_rows]] = np.arange(searches.num_rows)
    return indices[codes[searches.num_rows :]]


def _encode_rows(rows: pa.Table) -> np.ndarray:
    """Return int64 codes [n], each below n, that are equal exactly where `rows` are."""
    codes = np.zeros(rows.num_rows, np.int64)
    for column in rows.columns:
        codes = encode_values(pa.array(codes * rows.num_rows + encode_values(column)))
    return codes


def _hash_search_keys(searches: pa.Table) -> np.ndarray:
    """Return a uint64 hash [n] of SEARCH_KEY."""
    hashes = to_integers(searches["ts"]).astype(np.uint64)
    for name in ("user_id", "query", "search_id"):
        hashes = hashes * _MULTIPLIER + hash_strings(searches[name]).view(np.uint64)
    return hashes
