"""Which rows belong to forgotten users. The lake stores keyed digests of ids, never the ids.

A digest is BLAKE2b, keyed per lake, of the SHA-256 of "user:ID" or "search:ID".
"""

import hashlib
import math
import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time
from json import JSONDecodeError, loads
from typing import Literal, NamedTuple, Self
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.schemas import FEEDBACK, FORGOTTEN, REJECTS, Table
from etl.settings import InputSettings
from etl.tables.data_files import DataFileWriter, read_data_files, select_schema
from etl.tables.snapshot import LakeSnapshot, TableChange
from safro.errors import CorruptFileError
from safro.identity import UUID_PATTERN, normalize_id
from safro.lake import layout, storage
from safro.lake.manifest import Manifest

type IdType = Literal["user", "search"]

_KEYED_PREFIX = "b2:"
_KEY_BYTES = 32
# In a raw line, an id starts and ends where its neighbour is not one of these characters.
_ID_CHARACTER = r"[\w@.\-]"
_ID_START = re.compile(rf"(?<!{_ID_CHARACTER})\S")
_ID_END = re.compile(rf"(?:\.0+)?(?!{_ID_CHARACTER})")
_FIELD = re.compile(r"""[^\s,;"{}\[\]]+""")
_WORD = re.compile(r"[^\s,;|:\"{}\[\]]+")
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\.|""')
_UUID = re.compile(UUID_PATTERN, re.IGNORECASE)
_REQUEST_SCHEMA = pa.schema(
    [("search_id", pa.string()), *select_schema(FORGOTTEN, ["day", "ts", "replaced"])]
)


class DenylistEntry(NamedTuple):
    """A row of the table `forgotten`."""

    digest: str
    length: int | None  # of the id, to find it in a malformed line; None if unknown
    day: date | None = None  # of a search, whose id other users may also have
    ts: datetime | None = None
    replaced: bool | None = None  # if so, a request of `day` that has the id now supersedes it


class Denylist:
    """An immutable, picklable set of forgotten users and their searches. Falsy when empty."""

    def __init__(
        self,
        key: bytes,
        entries: Iterable[DenylistEntry] = (),
        lag_days: int = 1,
        timezone: str = "UTC",
    ):
        """`lag_days` is how many days after its search a rejected line can be its feedback."""
        self._key, self._lag_days, self._timezone = key, lag_days, timezone
        self.entries = frozenset(entries)
        self._entries_by_digest: dict[str, list[DenylistEntry]] = defaultdict(list)
        for entry in self.entries:
            self._entries_by_digest[entry.digest].append(entry)
        self._lengths = sorted({entry.length for entry in self.entries if entry.length})
        self._has_unknown_spellings = any(entry.length is None for entry in self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    @classmethod
    def read(cls, lake: str, manifest: Manifest | None) -> Self:
        """Return the denylist that `manifest` publishes. A lake without a key gets a new one."""
        manifest = manifest or Manifest()
        files = LakeSnapshot(lake, manifest.tables).list_files(FORGOTTEN)
        entries = _to_entries(read_data_files(FORGOTTEN, files))
        key_path = _get_key_path(lake)
        key = storage.read_bytes(key_path) if storage.path_exists(key_path) else b""
        if len(key) != _KEY_BYTES:
            if any(entry.digest.startswith(_KEYED_PREFIX) for entry in entries):
                raise CorruptFileError(
                    f"{key_path} is missing or damaged, and without it forgotten users cannot be "
                    "kept out. Restore it from a backup."
                )
            key = secrets.token_bytes(_KEY_BYTES)
        window_s = InputSettings(**manifest.settings.get("input", {})).attribution_window_s
        return cls(
            key, entries, math.ceil(window_s / 86_400), manifest.settings.get("timezone", "UTC")
        )

    def stage_change(self, snapshot: LakeSnapshot, writer: DataFileWriter) -> TableChange:
        """Save the key and stage the entries. Return the change that overwrites `forgotten`."""
        storage.write_bytes(_get_key_path(snapshot.lake), self._key)
        files = writer.write_rows(FORGOTTEN, self.to_rows()) if self else []
        return TableChange(FORGOTTEN, files, snapshot.list_files(FORGOTTEN), len(self))

    def to_rows(self) -> pa.Table:
        """Return the rows of the table `forgotten`, sorted by digest."""
        return _to_rows(self.entries).sort_by("digest")

    def with_entries(self, rows: pa.Table) -> Self:
        """Return this denylist extended with rows of the table `forgotten`."""
        return self._with_all_entries(self.entries.union(_to_entries(rows)))

    def apply_key(self) -> Self:
        """Return this denylist with its key applied to digests that are plain SHA-256."""
        entries = (
            e._replace(digest=_apply_key(self._key, bytes.fromhex(e.digest))) for e in self.entries
        )
        return self._with_all_entries(entries)

    def with_users(self, user_ids: Iterable[str]) -> Self:
        """Return this denylist extended with `user_ids`, in any spelling of a number."""
        ids = filter(None, (normalize_id(user_id, ()) for user_id in user_ids))
        return self.with_entries(_to_rows(self._create_entry("user", id_) for id_ in ids))

    def with_replaced_days(self, days: Collection[date]) -> Self:
        """Return this denylist with the searches of `days` marked as `replaced`."""
        return self._with_all_entries(
            e._replace(replaced=True) if e.day in days else e for e in self.entries
        )

    def digest_searches(self, events: pa.Table) -> pa.Table:
        """Return `forgotten` rows for the requests of forgotten users in `events`."""
        rows = events.select(["search_id", "day", "ts"]).filter(self.match_users(events["user_id"]))
        return _to_rows(
            {
                self._create_entry("search", row["search_id"])._replace(
                    day=row["day"], ts=row["ts"]
                )
                for row in rows.drop_null().to_pylist()
            }
        )

    def list_requests(self, search_ids: pa.ChunkedArray) -> pa.Table:
        """Return the forgotten requests with one of `search_ids`: search_id, day, ts and replaced.

        An entry of an earlier format has no time. It gets the start of its day, or of 1970.
        """
        rows = {
            (search_id, entry.day, entry.ts or self._get_day_start(entry.day), bool(entry.replaced))
            for search_id in pc.unique(search_ids).drop_null().to_pylist()
            for entry in self._find_entries("search", search_id)
        }
        return pa.Table.from_pylist(
            [dict(zip(_REQUEST_SCHEMA.names, row, strict=True)) for row in rows], _REQUEST_SCHEMA
        )

    def match_users(self, user_ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return a bool array [n]: whether each id is a forgotten user's."""
        candidates = pc.unique(user_ids).drop_null().to_pylist() if self else []
        matches = [user_id for user_id in candidates if self._contains_id("user", user_id)]
        return np.array(pc.is_in(user_ids, pa.array(matches, pa.string())), dtype=bool)

    def match_rows(self, table: Table, rows: pa.Table) -> np.ndarray:
        """Return a bool array [n]: whether each row of `table` names a forgotten user.

        `rows` needs the columns that `list_identifying_columns` returns. For feedback that names
        only a search, see `etl.jobs.forget.feedback_rows`.
        """
        is_match = self.match_users(rows["user_id"])
        if not self or table != REJECTS:
            return is_match
        # A malformed line may have its user in any field. A log row without a user has none.
        is_anonymous = pc.and_(pc.equal(rows["source"], "log"), pc.equal(rows["reason"], "no_user"))
        is_misparsed = pc.is_in(rows["reason"], pa.array(["malformed", "unreadable_time"]))
        is_unattributed = pc.and_not(
            pc.or_(pc.is_null(rows["user_id"]), is_misparsed), is_anonymous
        )
        indices = np.flatnonzero(np.array(is_unattributed, dtype=bool) & ~is_match)
        lines = rows.select(list_identifying_columns(table)).take(indices).to_pylist()
        is_match[indices] = [self._match_line(r["content"], r["source"], r["day"]) for r in lines]
        return is_match

    def _match_line(self, line: str | None, source: str, day: date | None) -> bool:
        texts = {line, _ESCAPE.sub(_unescape_match, line)} if line else set()
        return any(
            self._contains_id("user", candidate)
            or (source == FEEDBACK.name and self._contains_id("search", candidate, day))
            for candidate in {id_ for text in texts for id_ in self._iter_possible_ids(text)}
        )

    def _iter_possible_ids(self, line: str) -> Iterator[str]:
        """Yield each field, and each delimited substring that is as long as a forgotten id."""
        yield from _FIELD.findall(line)
        yield from _WORD.findall(line)
        for start in (match.start() for match in _ID_START.finditer(line)):
            for end in (start + length for length in self._lengths):
                if end <= len(line) and _ID_END.match(line, end):
                    yield line[start:end]

    def _contains_id(self, id_type: IdType, text: str | None, day: date | None = None) -> bool:
        return any(
            day is None or entry.day is None or 0 <= (day - entry.day).days <= self._lag_days
            for entry in self._find_entries(id_type, text or "")
        )

    def _find_entries(self, id_type: IdType, text: str) -> Iterator[DenylistEntry]:
        canonical = normalize_id(text, ()) or text
        spellings = {text, canonical}
        if self._has_unknown_spellings and canonical.isascii() and canonical.isdigit():
            spellings.update(_list_float_spellings(canonical))
        if id_type == "search" and _UUID.fullmatch(text):
            spellings.update((text.lower(), text.upper()))
        for spelling in spellings:
            yield from self._entries_by_digest.get(self._compute_digest(id_type, spelling), ())

    def _get_day_start(self, day: date | None) -> datetime:
        return datetime.combine(day or date(1970, 1, 1), time(), ZoneInfo(self._timezone))

    def _with_all_entries(self, entries: Iterable[DenylistEntry]) -> Self:
        return type(self)(self._key, entries, self._lag_days, self._timezone)

    def _create_entry(self, id_type: IdType, text: str) -> DenylistEntry:
        return DenylistEntry(self._compute_digest(id_type, text), len(text))

    def _compute_digest(self, id_type: IdType, text: str) -> str:
        message = f"{id_type}:{text}".encode(errors="surrogatepass")
        return _apply_key(self._key, hashlib.sha256(message).digest())


def list_identifying_columns(table: Table) -> list[str]:
    """Return the columns of `table` that `Denylist.match_rows` reads."""
    if table == REJECTS:
        return ["user_id", "source", "reason", "content", "day"]
    return ["user_id"]


def _get_key_path(lake: str) -> str:
    return storage.join_path(lake, FORGOTTEN.name, layout.DENYLIST_KEY_FILE)


def _apply_key(key: bytes, sha256_digest: bytes) -> str:
    return _KEYED_PREFIX + hashlib.blake2b(sha256_digest, key=key, digest_size=16).hexdigest()


def _to_entries(rows: pa.Table) -> list[DenylistEntry]:
    return [DenylistEntry(**row) for row in rows.to_pylist()]


def _to_rows(entries: Iterable[DenylistEntry]) -> pa.Table:
    return pa.Table.from_pylist([entry._asdict() for entry in entries], FORGOTTEN.arrow_schema)


def _list_float_spellings(digits: str) -> list[str]:
    """Return the spellings of a whole number as a float, a decimal and a Java double."""
    if len(digits) > 1 and digits.startswith("0"):
        return []  # 007 is text, not the number 7
    mantissa = f"{digits[0]}.{digits[1:].rstrip('0') or '0'}"
    decimals = [f"{digits}.{'0' * scale}" for scale in (1, 2, 9, 18)]
    return [*decimals, f"{mantissa}E{len(digits) - 1}"]


def _unescape_match(match: re.Match[str]) -> str:
    """Return the text of one JSON, Postgres or CSV escape sequence."""
    with suppress(JSONDecodeError):
        return loads(f'"{match[0]}"')
    return match[0][-1]
