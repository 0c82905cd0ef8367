"""Settings of the Spark stages. Importing them does not import Spark."""

import codecs
from datetime import date
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, Field, field_validator

from etl.ingest.time_patterns import EPOCH_UNITS, translate_pattern
from etl.labels.relatedness.settings import RelatednessSettings
from safro.feedback_settings import MAX_WINDOW_DAYS
from safro.identity import DEFAULT_ANONYMOUS_IDS
from safro.lake.storage import resolve_location
from safro.settings import SettingsSection

USUAL_OBJECTIVES = ("click", "long_play", "watch_time", "relevance")


def _known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ValueError("not an IANA time zone, such as UTC or Asia/Shanghai") from None
    return name


TimeZone = Annotated[str, AfterValidator(_known_zone)]


class FileSettings(SettingsSection):
    """How to read one input. Unset values are detected from the files."""

    columns: dict[str, str | tuple[str, ...]] = Field(
        {},
        description="The source field of each SaFRO column: a name, a dotted path, a list of "
        'fallbacks, or "" to ignore the column.',
    )
    format: Literal["parquet", "delta", "csv", "tsv", "jsonl", "ubi"] | None = Field(
        None, description="The file format. All but `ubi` are detected from the content."
    )
    separator: str | None = Field(
        None, min_length=1, description="The field separator of delimited text."
    )
    quoting: bool | None = Field(
        None, description="Whether quotation marks are CSV quoting, rather than part of the values."
    )
    escapes: bool | None = Field(
        None, description="Whether backslashes are the escapes of a Postgres text export."
    )
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark of numbers.")
    encoding: str = Field("utf-8", description="The encoding of text files.")
    header: tuple[str, ...] | None = Field(
        None, description="The column names of delimited text that has no header."
    )
    time_format: str | None = Field(
        None,
        min_length=1,
        description="A Spark datetime pattern, or `epoch_s`, `epoch_ms`, `epoch_us` or `epoch_ns`.",
    )

    @property
    def column_paths(self) -> dict[str, list[str]]:
        """`columns` with each value as a list of paths, which is empty for an ignored column."""
        return {
            name: [path for path in ([value] if isinstance(value, str) else value) if path]
            for name, value in self.columns.items()
        }

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            "".encode(name)  # refuses codecs such as base64, which are not text encodings
            return codecs.lookup(name).name.removesuffix("-sig")
        except LookupError:
            raise ValueError("not an encoding, such as utf-8, utf-16, cp1252 or gbk") from None

    @field_validator("separator")
    @classmethod
    def _normalize_separator(cls, separator: str | None) -> str | None:
        if separator and set(separator) & set('"\r\n'):
            raise ValueError("must not contain a quotation mark or a line break")
        return "\t" if separator in ("\\t", "tab") else separator

    @field_validator("time_format")
    @classmethod
    def _validate_time_format(cls, time_format: str | None) -> str | None:
        try:
            if time_format and time_format not in EPOCH_UNITS:
                translate_pattern(time_format)
        except ValueError as error:
            raise ValueError(
                f'{error}; use a Spark datetime pattern, such as "dd/MM/yyyy HH:mm:ss", '
                f"or one of {', '.join(EPOCH_UNITS)}"
            ) from None
        return time_format


class InputSettings(FileSettings):
    """How to read the log, and in its subsections the other inputs."""

    anonymous_ids: tuple[str, ...] = Field(
        DEFAULT_ANONYMOUS_IDS,
        description="User ids that mean no user, compared case-insensitively.",
    )
    max_unreadable_share: float = Field(
        0.01, ge=0, le=1, description="The share of unreadable rows above which a run fails."
    )
    max_conflict_share: float = Field(
        0.01,
        ge=0,
        le=1,
        description="The share of log rows that are another version of a request, above which "
        "a run fails.",
    )
    attribution_window_s: float = Field(
        7 * 86_400,
        gt=0,
        le=MAX_WINDOW_DAYS * 86_400,
        description="How many seconds after a search its feedback still counts, for objectives "
        "that have no `feedback.NAME.window_days`.",
    )
    feedback: FileSettings = Field(FileSettings(), description="How to read `--feedback`.")
    activity: FileSettings = Field(FileSettings(), description="How to read `--activity`.")


class LabelSettings(RelatednessSettings):
    """Every constant of the label rules; docs/labels.md explains the rules."""

    alpha: float = Field(
        0.5, ge=0, le=1, description="Weight of the gap term; retention has the rest."
    )
    temperature: float = Field(
        1.0, gt=0, description="Divides the ratio of gap to baseline in the gap term."
    )
    quantile: float = Field(
        0.6, ge=0, le=1, description="The quantile of a user's earlier gaps that is their baseline."
    )
    keystroke_s: float = Field(
        1,
        ge=0,
        le=3600,
        description="A request that another text follows within this many seconds is a keystroke.",
    )
    repeat_s: float = Field(
        1800,
        ge=0,
        le=86_400,
        description="The same text again within this many seconds is paging, not a new search.",
    )
    reformulation_s: float = Field(
        300,
        ge=0,
        le=86_400,
        description="Seconds within which a related next search is a reformulation.",
    )
    gap_days: int = Field(
        7,
        ge=0,
        le=365,
        description="Days after a search's day within which a next search gives it a gap.",
    )
    baseline_days: int = Field(
        28, ge=1, le=365, description="Days before a search's day whose gaps make up the baseline."
    )
    baseline_min_gaps: int = Field(
        5, ge=1, description="Gaps that a user needs for a baseline of their own."
    )
    baseline_min_users: int = Field(
        20,
        ge=1,
        description="Users with their own baseline that a day needs for a population baseline.",
    )
    baseline_default_s: float = Field(
        3600,
        gt=0,
        description="The baseline in seconds where there is neither a user's nor a population's.",
    )
    baseline_floor_s: float = Field(1, gt=0, description="The smallest baseline, in seconds.")
    retention_days: int = Field(
        1,
        ge=1,
        le=365,
        description="Days after a search's day within which a return counts as retention.",
    )
    thin_share: float = Field(
        0.5,
        ge=0,
        le=1,
        description="A day is thin below this share of its weekday's median number of users.",
    )
    thin_min_users: int = Field(
        100, ge=1, description="The smallest median number of users at which `thin_share` applies."
    )
    thin_weeks: int = Field(
        4, ge=1, le=52, description="Weeks over which a weekday's median number of users is taken."
    )
    bad_days: Annotated[tuple[date, ...], AfterValidator(lambda d: tuple(sorted(set(d))))] = Field(
        (), description="Days that count as thin, whatever their number of users."
    )
    automated_searches: int = Field(
        1000, ge=1, description="A user-day with more searches than this is flagged as automated."
    )
    quick_switch_satisfies: bool = Field(
        True, description="If false, a quick unrelated search also sets satisfaction to 0."
    )

    @property
    def horizon_days(self) -> int:
        """The number of later days that a label depends on. It is final once they are complete."""
        return max(self.gap_days, self.retention_days)


class ExampleSettings(SettingsSection):
    """The [examples] section: which searches are trained on."""

    days: int = Field(
        default=90, ge=1, le=3650, description="Train on the searches of this many newest days."
    )
    history_lag_days: int = Field(
        default=2,
        ge=1,
        le=28,
        description="A search's history features end this many days before it, as in serving.",
    )


class UserFeatureSettings(SettingsSection):
    """The [user_features] section: a team's own table, joined into `examples` and `history`."""

    table: Annotated[str, AfterValidator(lambda path: path and resolve_location(path))] = Field(
        default="", description="A Delta or Parquet table with a row for each user and day."
    )
    user_id: str = Field(default="user_id", description="Its column of user ids.")
    day: str = Field(
        default="day", description="Its column of the day by whose end the values were known."
    )
    columns: tuple[str, ...] = Field(
        default=(), description="Its numeric or boolean columns to use. By default all others."
    )


class SparkSettings(SettingsSection):
    master: str | None = Field(
        None, description="Spark master URL, or sc://HOST:PORT for Spark Connect. By default local."
    )
    conf: dict[str, str | bool | int | float] = Field(
        {}, description="Spark properties, which override SaFRO's."
    )
    jars: tuple[str, ...] = Field(
        (), description="JAR files or directories to use instead of downloading Delta's JARs."
    )
    log_file: str | None = Field(
        None, description="Local file to append Spark's warnings and errors to. It may quote rows."
    )
    class_archive: bool = Field(
        True, description="Let the JVM archive its classes as it exits, and start from that."
    )
