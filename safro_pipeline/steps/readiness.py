"""Assessing whether a log can be trained on, and describing the result. Needs no JVM."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from safro.fusion_settings import MAX_OBJECTIVES, MIN_OBJECTIVES, FusionSettings
from safro.lake.example_records import Exclusion, ExclusionCause, FormulaSuggestion, Readiness
from safro.lake.manifest import Manifest
from safro_pipeline.context import StepContext
from safro_pipeline.settings import resolve_settings

if TYPE_CHECKING:
    import pyarrow as pa

MAX_INVALID_SCORE_SHARE = 0.1  # of the searches with candidates; above it, training is refused
LOW_REPLAY_RATE = 0.9

_CAUSE_DESCRIPTIONS: dict[ExclusionCause, str] = {
    "conflict": "were logged in several versions under one {column}, or user, time and query",
    "no_candidates": "have no candidate with a {column}",
    "invalid_score": "show a result whose {column} is outside its transform's domain",
    "missing_score": "show a result that has other scores but no {column}",
    "missing_item_id": "show a scored result with no {column}",
    "invalid_position": "have a {column} under 1 (the top is 1, and not shown is null)",
    "nothing_shown": "have no scored candidate with a {column}",
}


def attach_readiness(context: StepContext, manifest: Manifest) -> Manifest:
    """Return `manifest` with the readiness of its newest events, which must be committed."""
    fusion = _resolve_fusion(context, manifest)
    if not (manifest.objectives and fusion.objectives):
        return manifest.with_changes(readiness=None)

    from etl.jobs.examples.readiness import assess_readiness, sample_events
    from etl.schemas import EVENTS
    from etl.tables.data_files import iter_data_file
    from etl.tables.snapshot import LakeSnapshot

    files = LakeSnapshot(context.lake.location, manifest.tables).list_files(EVENTS)
    files.sort(key=lambda file: (file.partition["day"], file.rows, file.size), reverse=True)
    events, is_sample = sample_events(rows for f in files for rows in iter_data_file(EVENTS, f))
    orders = manifest.get_weight_orders(fusion.objectives)
    return manifest.with_changes(readiness=assess_readiness(events, fusion, is_sample, orders))


def preview_readiness(
    context: StepContext,
    events: pa.Table,
    objectives: Sequence[str],
    is_sample: bool,
) -> list[str]:
    """Return the lines that `label --dry-run` prints about the parsed `events` of a log.

    `objectives` are the log's score columns. `is_sample` says that it has more rows than these.
    """
    from etl.jobs.examples.readiness import assess_readiness, sample_events
    from etl.jobs.label.weight_counts import count_weights, update_weight_counts

    manifest = update_weight_counts(
        context.published or Manifest(), Counter(), count_weights(events)
    )
    names = tuple(dict.fromkeys([*manifest.objectives, *objectives]))
    fusion = _resolve_fusion(context, manifest.with_changes(objectives=names))
    if not (objectives and fusion.objectives):
        return [
            f"Readiness: the log can be labelled but not trained on. Training needs an item_id, a "
            f"position and {MIN_OBJECTIVES} to {MAX_OBJECTIVES} score_<objective> columns, or as "
            f"many named in fusion.objectives; the log has {len(objectives)}."
        ]
    events, is_truncated = sample_events([events])
    orders = manifest.get_weight_orders(fusion.objectives)
    return describe_readiness(assess_readiness(events, fusion, is_sample or is_truncated, orders))


def find_training_blocker(days: Sequence[tuple[int, Sequence[Exclusion]]]) -> str | None:
    """Return why a log cannot be trained on, or None. `days` has usable counts and exclusions.

    Searches with invalid or missing scores differ from the others, so without many of them the
    rest is a biased sample. A day on which every search lacks a score, as before an objective was
    logged, causes no such bias. Nor does the next of `days`, during which its logging began.
    """
    lost_count = scored_count = 0
    previous_usable_count = None
    for usable_count, exclusions in days:
        counts: Counter[ExclusionCause] = Counter()
        for exclusion in exclusions:
            counts[exclusion.cause] += exclusion.search_count
        if previous_usable_count == 0:
            del counts["missing_score"]
        previous_usable_count = usable_count
        if usable_count or counts["invalid_score"]:
            lost_count += counts["invalid_score"] + counts["missing_score"]
            scored_count += usable_count + counts.total() - counts["no_candidates"]
    if lost_count > MAX_INVALID_SCORE_SHARE * scored_count:
        return (
            f"Cannot train: {lost_count:,} of {scored_count:,} searches with candidates "
            f"({lost_count / scored_count:.1%}) have invalid or missing scores, and above "
            f"{MAX_INVALID_SCORE_SHARE:.0%} the rest is a biased sample. Correct the log, or set "
            "fusion.transforms (`linear` accepts negative scores)."
        )
    if not any(usable_count for usable_count, _ in days):
        return "Cannot train: no search is usable."
    return None


def describe_readiness(readiness: Readiness | None) -> list[str]:
    """Return `readiness` as lines for a terminal, none if there is no result."""
    if readiness is None:
        return []
    details = [
        *(describe_exclusion(exclusion) for exclusion in readiness.exclusions),
        *list_readiness_notes(readiness),
    ]
    settings = format_suggestion(readiness.suggestion) if readiness.suggestion else []
    return [
        f"Readiness: {summarize_readiness(readiness)}",
        *(f"  {line}" for line in details),
        *(f"    {line}" for line in settings),
    ]


def summarize_readiness(readiness: Readiness) -> str:
    """Return one sentence with the share of usable searches."""
    usable_count, count = readiness.usable_count, readiness.request_count
    searches = "sampled searches" if readiness.is_sample else "searches"
    share = usable_count / count
    return f"{usable_count:,} of {count:,} {searches} ({share:.1%}) are usable for training."


def describe_exclusion(exclusion: Exclusion) -> str:
    """Return a sentence with the count, the cause and its column."""
    description = _CAUSE_DESCRIPTIONS[exclusion.cause].format(column=exclusion.column)
    return f"{exclusion.search_count:,} {description}."


def list_readiness_notes(readiness: Readiness) -> list[str]:
    """Return sentences about scores, candidates, exploration and replay, in that order."""
    notes = [
        f"score_{name} has {count:,} values that its transform, {readiness.transforms[name]}, does "
        f"not accept. Set fusion.transforms, as in --set fusion.transforms.{name}=linear."
        for name, count in readiness.invalid_score_counts.items()
    ]
    if readiness.pinned_count:
        notes.append(f"{readiness.pinned_count:,} usable searches have a pinned slot.")
    if readiness.is_shown_only:
        notes.append("Only shown results are logged, so a model learns only how to reorder them.")
    elif readiness.usable_count:
        notes.append("Candidates that were not shown are logged too.")
    if readiness.usable_count and not readiness.explored_count:
        notes.append(
            "No search has a propensity under 1, so a gain can be proved only by a canary."
        )
    if blocker := find_training_blocker([(readiness.usable_count, readiness.exclusions)]):
        notes.append(blocker)
    return [*notes, *_describe_replay(readiness)]


def format_suggestion(suggestion: FormulaSuggestion) -> list[str]:
    """Return the suggested settings as lines of TOML."""
    transforms = ", ".join(
        f'{_format_toml_key(name)} = "{transform}"'
        for name, transform in suggestion.transforms.items()
    )
    objectives = json.dumps(suggestion.objectives, ensure_ascii=False)
    return ["[fusion]", f"objectives = {objectives}", f"transforms = {{ {transforms} }}"]


def _describe_replay(readiness: Readiness) -> list[str]:
    rate, suggestion, notes = readiness.replay_rate, readiness.suggestion, []
    if rate is not None:
        notes.append(f"Replay rate: {rate:.1%} of searches show the order that the formula gives.")
    elif not suggestion:
        notes.append(
            "Replay rate: unknown. It needs usable searches with 2 or more candidates, and either "
            "a `weights` column or fusion.production_weights."
        )
    if suggestion:
        notes.append(f"These settings replay {suggestion.replay_rate:.1%} of searches:")
    elif rate is not None and rate < LOW_REPLAY_RATE:
        notes.append(
            "No other fusion.transforms or order of fusion.objectives that was tried replays most "
            "of the log. Check the weights and fusion.scales. If a later stage re-ranks the list, "
            "a low rate is expected, and training uses the positions that were shown."
        )
    return notes


def _format_toml_key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)


def _resolve_fusion(context: StepContext, manifest: Manifest) -> FusionSettings:
    settings = resolve_settings(manifest, context.overrides, True, context.promotion_state)
    return manifest.complete_fusion(settings.fusion)
