"""The row accounting of each input, and the checks that turn it into errors."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date
from itertools import islice

from etl.settings import InputSettings
from safro.errors import LogFormatError

# Reject reasons that suggest a misread file. Together they are limited by `max_unreadable_share`.
UNREADABLE_REASONS = ("malformed", "bad_encoding", "unreadable_time", "unreadable_number")
MAX_TIME_SAMPLES = 1000
_MAX_FALLBACK_HASHES = 5000
# A score column is an objective if it has values in this many rows, or in this share of the
# scored rows. A stray field therefore cannot add one.
_MIN_OBJECTIVE_ROWS, _MIN_OBJECTIVE_SHARE = 100, 0.01


@dataclass
class InputStatistics:
    """Counts over any number of batches of one input. Duplicates are still included."""

    section: str  # of the settings, for messages
    source_name: str
    days: Counter[date | None] = field(default_factory=Counter)  # of the accepted rows
    reject_days: Counter[date | None] = field(default_factory=Counter)
    rejected: Counter[str] = field(default_factory=Counter)  # by reason
    scored_row_counts: Counter[str] = field(default_factory=Counter)  # by objective, in log order
    itemless_score_count: int = 0
    # The smallest hashes of the ids in a fallback column of `user_id` that an earlier one overrode.
    fallback_hashes: list[int] = field(default_factory=list)
    resolved_names: set[str] = field(default_factory=set)  # canonical names that the source has
    time_samples: dict[str, str] = field(default_factory=dict)  # unreadable times, one per date
    diagnoses: dict[str, tuple[str, str]] = field(default_factory=dict)  # reason: source, advice
    error: str | None = None  # why a split could not be read to its end

    @property
    def row_count(self) -> int:
        return self.days.total() + self.rejected.total()

    @property
    def objectives(self) -> list[str]:
        """The objectives that have scores, in the order of the log."""
        most = max(self.scored_row_counts.values(), default=0)
        minimum = min(_MIN_OBJECTIVE_ROWS - 1, _MIN_OBJECTIVE_SHARE * most)
        return [name for name, count in self.scored_row_counts.items() if count > minimum]

    def add_fallback_hashes(self, hashes: Iterable[int]) -> None:
        """Add `hashes` to a uniform sample, which does not depend on the order of the batches."""
        self.fallback_hashes = sorted({*self.fallback_hashes, *hashes})[:_MAX_FALLBACK_HASHES]

    def update(self, other: InputStatistics) -> None:
        """Add the counts of `other`."""
        self.days.update(other.days)
        self.reject_days.update(other.reject_days)
        self.rejected.update(other.rejected)
        self.scored_row_counts.update(other.scored_row_counts)
        self.itemless_score_count += other.itemless_score_count
        self.add_fallback_hashes(other.fallback_hashes)
        self.resolved_names |= other.resolved_names
        samples = self.time_samples | other.time_samples
        self.time_samples = dict(islice(samples.items(), MAX_TIME_SAMPLES))
        self.diagnoses = other.diagnoses | self.diagnoses
        self.error = self.error or other.error


IngestStatistics = dict[str, InputStatistics]  # by input name: log, feedback or activity


def merge_statistics(parts: Iterable[IngestStatistics]) -> IngestStatistics:
    """Return the sum of `parts`, which are left unchanged."""
    merged: IngestStatistics = {}
    for part in parts:
        for name, statistics in part.items():
            empty = InputStatistics(statistics.section, statistics.source_name)
            merged.setdefault(name, empty).update(statistics)
    return merged


def check_statistics(statistics: IngestStatistics, settings: InputSettings) -> None:
    """Raise LogFormatError if any input was misread. Call it before committing any row."""
    for totals in statistics.values():
        if totals.error:
            raise LogFormatError(totals.error)
        max_count = settings.max_unreadable_share * totals.row_count
        if sum(totals.rejected[reason] for reason in UNREADABLE_REASONS) > max_count:
            raise _create_unreadable_error(totals, settings.max_unreadable_share)
        if totals.itemless_score_count > max_count and not totals.scored_row_counts.total():
            raise LogFormatError(
                f"{totals.source_name} has scores but no item_id. "
                f"Map it: --set {totals.section}.columns.item_id=..."
            )
        if totals.rejected["future_time"] and not totals.days:
            raise LogFormatError(
                f"Every time in {totals.source_name} is more than a day in the future. "
                f"Check {totals.section}.time_format."
            )


def describe_unreadable_time(text: str | None, section: str) -> str:
    """Return advice on a time. Only text that starts like one is quoted: it may be a query."""
    if text is None:
        return f"The time is empty. Check {section}.columns."
    if re.fullmatch(r"\d\d?:\d\d(:\d\d)?([.,]\d+)?( ?[AaPp][Mm])?", text):
        return f"The times have no date, such as {text!r}. Export ts with both date and time."
    if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        return f"The values have no time of day, such as {text!r}."
    if re.fullmatch(r"[3-7]\d{4}([.,]\d+)?", text):
        return f"{text!r} is a spreadsheet's serial date. Save the column as a date and time."
    example = f"One is {text[:40]!r}. " if re.match(r"(\w{3},? ){0,2}\d[\d\W]{3}", text) else ""
    return f"{example}Check {section}.time_format; a time before 1990 is unreadable."


def describe_unreadable_number(path: str, text: str, section: str) -> str:
    """Return advice on a number. Only a short value is quoted: it may be a query."""
    is_quotable = len(text) <= 24 and text.isprintable() and not re.search(r"\w\s+[^\W\d]{4}", text)
    example = f"the value {text!r}" if is_quotable else "a value"
    advice = f"Check {section}.columns."
    if re.fullmatch(r"[+-]?[\d.]*,[\d.,]*", text):
        advice = f"Check {section}.decimal."
    elif re.fullmatch(r"\D{0,5}\d[\d.,' ]*\D{0,8}", text):
        advice = "Save it without a currency symbol, percent sign or unit."
    return f"{path} has {example}, which is not a number. {advice}"


def _create_unreadable_error(totals: InputStatistics, max_share: float) -> LogFormatError:
    counts = Counter({reason: totals.rejected[reason] for reason in UNREADABLE_REASONS})
    reason, count = counts.most_common(1)[0]
    source_name, advice = totals.diagnoses[reason]
    return LogFormatError(
        f"{counts.total():,} of {totals.row_count:,} rows are unreadable, above "
        f"input.max_unreadable_share={max_share:g}. {count:,} of them: "
        f"{reason.replace('_', ' ')}, first in {source_name}. {advice}"
    )
