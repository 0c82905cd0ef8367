"""The report's readiness section: whether the log can be trained on."""

from safro.lake.example_records import Exclusion, Readiness, merge_exclusions
from safro.lake.manifest import Manifest
from safro_pipeline.report.blocks import Finding, ReportBlock, ReportSection, ReportTable, Tone
from safro_pipeline.steps.readiness import (
    LOW_REPLAY_RATE,
    describe_exclusion,
    find_training_blocker,
    format_suggestion,
    list_readiness_notes,
    summarize_readiness,
)


def build_readiness_section(manifest: Manifest) -> ReportSection | None:
    """Return the section, or None if the lake has no readiness result."""
    if (readiness := manifest.readiness) is None:
        return None
    blocks: list[ReportBlock] = [Finding(_select_tone(readiness), summarize_readiness(readiness))]
    if readiness.exclusions:
        blocks.append(_build_exclusion_table("Unusable searches", readiness.exclusions))
    blocks += list_readiness_notes(readiness)
    if readiness.suggestion:
        blocks += [f"`{line}`" for line in format_suggestion(readiness.suggestion)]
    days = manifest.example_days.values()
    if exclusions := merge_exclusions(e for day in days for e in day.exclusions):
        count = sum(day.example_count for day in days)
        blocks.append(_build_exclusion_table(f"Left out of the {count:,} examples", exclusions))
    return ReportSection("Readiness for training", blocks)


def _select_tone(readiness: Readiness) -> Tone:
    if find_training_blocker([(readiness.usable_count, readiness.exclusions)]):
        return "bad"
    does_replay = (readiness.replay_rate or 0) >= LOW_REPLAY_RATE
    return "good" if does_replay and not readiness.suggestion else "unsure"


def _build_exclusion_table(caption: str, exclusions: tuple[Exclusion, ...]) -> ReportTable:
    rows = [[e.cause, e.column, describe_exclusion(e)] for e in exclusions]
    return ReportTable(caption, ["Cause", "Column", "Searches"], rows, True)
