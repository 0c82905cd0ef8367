"""Which requests can be trained on: the one rule for `examples` and for the readiness check."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import encode_values, mark_run_starts, to_integers
from etl.jobs.examples.candidates import Candidates
from etl.labels.conflicts import digest_versions, mark_conflicts
from safro.fusion import Fusion
from safro.lake.example_records import Exclusion, ExclusionCause, merge_exclusions


@dataclass(frozen=True)
class Usability:
    """The result of `assess_requests`."""

    is_usable: np.ndarray  # bool [requests]
    is_kept: np.ndarray  # bool [candidates]: a rankable candidate of a usable request
    is_pinned: np.ndarray  # bool [candidates]: shown, with no scores
    is_invalid: np.ndarray  # bool [candidates, objectives]: outside its transform's domain
    exclusions: tuple[Exclusion, ...]


def assess_requests(
    events: pa.Table, request_index: np.ndarray, candidates: Candidates, fusion: Fusion
) -> Usability:
    """Return which requests and candidates can be trained on, and why the others cannot.

    A shown result with no scores is a pinned slot. Any other shown result needs an id and valid
    scores, or its request is excluded. A candidate that was not shown and lacks them is dropped.
    `candidates` were merged from `events`, whose rows belong to the requests `request_index`.
    """
    is_shown, is_missing = candidates.is_shown, np.isnan(candidates.scores)
    is_valid = fusion.find_valid_scores(candidates.scores)
    is_invalid, is_scored = ~is_valid & ~is_missing, ~is_missing.all(axis=1)
    has_id = candidates.item_ids.is_valid().to_numpy(zero_copy_only=False)
    is_organic = is_shown & is_scored

    def find_requests(mask: np.ndarray) -> np.ndarray:
        return candidates.count_by_request(mask) > 0

    def check_scores(
        cause: ExclusionCause, is_bad: np.ndarray
    ) -> Sequence[tuple[ExclusionCause, str, np.ndarray]]:
        return [
            (cause, f"score_{name}", find_requests(is_organic & is_bad[:, column]))
            for column, name in enumerate(fusion.objectives)
        ]

    checks: list[tuple[ExclusionCause, str, np.ndarray]] = [
        ("conflict", "search_id", _find_conflicts(events, request_index, candidates)),
        ("no_candidates", "score_<objective>", ~find_requests(is_scored)),
        *check_scores("invalid_score", is_invalid),
        *check_scores("missing_score", is_missing),
        ("missing_item_id", "item_id", find_requests(is_organic & ~has_id)),
        ("invalid_position", "position", find_requests(candidates.positions < 1)),
        ("nothing_shown", "position", ~find_requests(is_organic)),
    ]
    is_usable, exclusions = np.ones(candidates.request_count, bool), []
    for cause, column, is_excluded in checks:
        if count := int((is_usable & is_excluded).sum()):
            exclusions.append(Exclusion(cause=cause, column=column, search_count=count))
            is_usable &= ~is_excluded
    return Usability(
        is_usable=is_usable,
        is_kept=is_usable[candidates.request_index] & has_id & is_valid.all(axis=1),
        is_pinned=is_shown & ~is_scored,
        is_invalid=is_invalid,
        exclusions=merge_exclusions(exclusions),
    )


def _find_conflicts(
    events: pa.Table, request_index: np.ndarray, candidates: Candidates
) -> np.ndarray:
    """Return bool [requests]: whether a request was logged in several versions.

    Versions with one time are the conflicts that `label` counts. Rows with another time, such as
    a second page, are another version only if they contradict the rest.
    """
    count = candidates.request_count
    has_siblings = np.bincount(request_index, minlength=count)[request_index] > 1
    if not has_siblings.any():
        return np.zeros(count, bool)
    events, request_index = events.filter(has_siblings), request_index[has_siblings]
    is_marked = mark_conflicts(digest_versions(events), request_index)

    shown = candidates.request_index[candidates.is_shown]
    slot_counts = _count_distinct(shown, candidates.positions[candidates.is_shown], count)
    has_later_rows = _count_distinct(request_index, to_integers(events["ts"]), count) > 1
    weighted = has_later_rows[request_index] & events["weights"].is_valid().to_numpy()
    weights = pc.binary_join(events["weights"].filter(weighted).cast(pa.list_(pa.string())), ",")
    is_contradicted = (
        (candidates.count_by_request(candidates.is_inconsistent) > 0)
        | (slot_counts < np.bincount(shown, minlength=count))
        | (_count_distinct(request_index[weighted], encode_values(weights), count) > 1)
    )
    is_conflict = np.bincount(request_index[is_marked], minlength=count) > 0
    return is_conflict | (has_later_rows & is_contradicted)


def _count_distinct(request_index: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Return the number of distinct `values` of each of `count` requests."""
    order = np.lexsort((values, request_index))
    is_first = mark_run_starts(request_index[order], values[order])
    return np.bincount(request_index[order][is_first], minlength=count)
