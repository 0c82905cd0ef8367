"""The building blocks of a report section. They hold plain text, which the template escapes."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from safro.statistics.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MISSING = "n/a"

Tone = Literal["good", "bad", "unsure"]


@dataclass(frozen=True)
class Finding:
    """A conclusion, which the page repeats at its top."""

    tone: Tone
    text: str


@dataclass(frozen=True)
class ReportTable:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    prose: bool = False  # left-align and wrap the cells
    shaded: Sequence[int] = ()  # numeric columns whose cells are darker where larger

    def compute_shade(self, cell: str) -> float:
        """Return the magnitude of a shaded `cell`, from 0 to 1 for the table's largest."""
        largest = max(abs(float(row[column])) for row in self.rows for column in self.shaded)
        return abs(float(cell)) / largest if largest else 0

    def format_text(self) -> str:
        """Return the table with aligned columns, for a terminal."""
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = ("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)
        return "\n  ".join([f"{self.caption}:", *padded])


@dataclass(frozen=True)
class Chart:
    caption: str
    draw: Callable[[Axes], Any]


ReportBlock = str | Finding | ReportTable | list[Chart]


@dataclass(frozen=True)
class ReportSection:
    title: str
    blocks: Sequence[ReportBlock]

    @property
    def findings(self) -> list[Finding]:
        return [block for block in self.blocks if isinstance(block, Finding)]

    def format_text(self) -> str:
        """Return every block but the charts, for a terminal."""
        parts = []
        for block in self.blocks:
            if isinstance(block, ReportTable):
                parts.append(block.format_text())
            elif not isinstance(block, list):
                text = block if isinstance(block, str) else block.text
                parts.append(
                    textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)
                )
        return "\n\n".join(parts)


def format_number(value: float | None, spec: str = "z.3f") -> str:
    """Return `value` formatted by `spec`, or MISSING for None."""
    return MISSING if value is None else format(value, spec)


def format_interval(estimate: Interval | Mapping[str, float] | None, spec: str = ".3f") -> str:
    """Return "value (low to high)", or MISSING for None."""
    if estimate is None:
        return MISSING
    interval = Interval.model_validate(estimate)
    return f"{interval.value:{spec}} ({interval.low:{spec}} to {interval.high:{spec}})"


def compute_share(part: float, whole: float) -> float | None:
    """Return `part` / `whole`, or None if `whole` is 0."""
    return part / whole if whole else None
