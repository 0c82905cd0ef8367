"""What the Ranker chose, and the record of it that goes back into the log."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from safro.context import Context, convert_to_json
from safro.errors import InvalidRequestError

ItemId = str | int


class Decision(NamedTuple):
    """The result of one request. `scores` and `context` are copies of what was ranked."""

    weights: np.ndarray  # [objectives]
    order: np.ndarray  # [candidates], indices into `scores`, best first
    propensity: float
    model: str  # a run id, or "production"
    objectives: tuple[str, ...]  # of the model that served the request
    query: str
    scores: np.ndarray  # [candidates, score_names]
    context: Context  # flattened
    greedy_weights: np.ndarray  # [objectives], what the model serves without exploration
    explore: float
    rollout: str | None  # the allocation that assigned the user, if any
    user_id: str | None
    score_names: tuple[str, ...]  # all that were passed, `objectives` first

    @property
    def missing_scores(self) -> list[str]:
        """The objectives that the request lacked, which had no effect on the order."""
        return [name for name in self.objectives if name not in self.score_names]

    def record(
        self,
        *,
        user_id: str | None = None,
        ts: datetime | str,
        item_ids: Sequence[ItemId],
        search_id: str | None = None,
        shown: int = 10,
        feedback: Mapping[str, Mapping[Any, float]] | None = None,
        final_order: Sequence[ItemId] | None = None,
    ) -> dict[str, Any]:
        """Return one JSON Lines record for `safro label`.

        `user_id` defaults to the one passed to `rank`. `feedback` maps an objective, then an item
        id, to an amount. `final_order` is the list that a later stage produced, as item ids or
        candidate indices; an id that is no candidate's is a pinned slot. The first `shown` items
        get a position.
        """
        request = self.describe_request(ts, search_id, user_id)
        columns = self.describe_results(item_ids, shown, feedback or {}, final_order)
        rows = zip(*columns.values(), strict=True)
        return request | {"results": list(map(dict, map(zip, repeat(list(columns)), rows)))}

    def describe_request(
        self, ts: datetime | str, search_id: str | None, user_id: str | None = None
    ) -> dict[str, Any]:
        """Return the fields of `record` other than `results`."""
        if user_id is None and self.user_id is None:
            raise InvalidRequestError("A record needs user_id: pass it to `record` or to `rank`.")
        return {
            **({} if search_id is None else {"search_id": str(search_id)}),
            "user_id": self.user_id if user_id is None else str(user_id),
            "ts": convert_to_json(ts),
            "query": self.query,
            **{f"context_{n}": convert_to_json(v) for n, v in self.context.items()},
            "objectives": list(self.objectives),
            "weights": self.weights.tolist(),
            "propensity": self.propensity,
            "model": self.model,
            "rollout": self.rollout,
            "explore": self.explore,
            "greedy_weights": self.greedy_weights.tolist(),
        }

    def describe_results(
        self,
        item_ids: Sequence[ItemId],
        shown: int,
        feedback: Mapping[str, Mapping[Any, float]],
        final_order: Sequence[ItemId] | None = None,
    ) -> dict[str, list[Any]]:
        """Return the `results` of `record` as columns: the shown items, then the others."""
        self.check_item_ids(item_ids)
        if shown < 0:
            raise InvalidRequestError(f"shown must be 0 or more, not {shown}.")
        ids, rows, scores = list(map(str, item_ids)), self.order, self.scores
        if final_order is not None:
            slots = _resolve_slots(final_order, item_ids)[:shown]
            pinned = [slot for slot in slots if isinstance(slot, str)]
            top = [len(ids) + pinned.index(s) if isinstance(s, str) else s for s in slots]
            rows, shown = np.array([*dict.fromkeys(top + rows.tolist())], int), len(slots)
            ids += pinned
            scores = np.pad(scores, [(0, len(pinned)), (0, 0)], constant_values=np.nan)
        ids, scores = [ids[row] for row in rows.tolist()], scores.take(rows, axis=0)
        if np.count_nonzero(is_finite := np.isfinite(scores)) < scores.size:
            scores = np.where(is_finite, scores, np.array(None))
        shown_ids, unshown = ids[:shown], [None] * (len(ids) - shown)
        columns: dict[str, list[Any]] = {
            "item_id": ids,
            "position": [*range(1, len(shown_ids) + 1), *unshown],
        }
        columns |= zip([f"score_{n}" for n in self.score_names], scores.T.tolist(), strict=True)
        for objective, by_item in feedback.items():
            amounts = {str(item_id): float(amount) for item_id, amount in by_item.items()}
            columns[objective] = [amounts.get(item_id, 0.0) for item_id in shown_ids] + unshown
        return columns

    def check_item_ids(self, item_ids: Sequence[ItemId]) -> None:
        """Raise InvalidRequestError unless there is one id for each candidate."""
        if len(item_ids) != len(self.order):
            raise InvalidRequestError(
                f"item_ids has {len(item_ids)} ids for {len(self.order)} candidates."
            )


class Decisions(NamedTuple):
    """The results of a batch of requests."""

    weights: np.ndarray  # [requests, objectives]
    orders: list[np.ndarray]
    propensities: np.ndarray  # [requests]
    model: str  # the promoted model, which serves requests that have no user id
    models: list[str] | None = None  # the model that served each request
    greedy_weights: np.ndarray | None = None  # [requests, objectives]
    explore: float = 0.0
    rollout: str | None = None  # the allocation that assigned the user ids, if any
    objectives: tuple[str, ...] = ()  # of all arms; one that a model does not read has weight 0
    model_objectives: Mapping[str, tuple[str, ...]] = {}  # those that each model reads


def _resolve_slots(final_order: Sequence[ItemId], item_ids: Sequence[ItemId]) -> list[int | str]:
    """Return a candidate index for each entry of `final_order`, or the id of a pinned item."""
    index_by_id = {str(item_id): index for index, item_id in reversed(list(enumerate(item_ids)))}
    entries = [int(entry) if _is_integer(entry) else str(entry) for entry in final_order]
    has_indices = _has_indices(entries, item_ids, index_by_id)
    slots = [
        entry if has_indices and isinstance(entry, int) else index_by_id.get(str(entry), str(entry))
        for entry in entries
    ]
    if len(set(slots)) < len(slots):
        raise InvalidRequestError("final_order names an item more than once.")
    return slots


def _has_indices(
    entries: Sequence[int | str], item_ids: Sequence[ItemId], index_by_id: Mapping[str, int]
) -> bool:
    """Return whether the integers in `entries` are candidate indices, as opposed to item ids."""
    integers = [entry for entry in entries if isinstance(entry, int)]
    id_count = sum(str(integer) in index_by_id for integer in integers)
    if not all(0 <= integer < len(item_ids) for integer in integers):
        if not id_count:
            raise InvalidRequestError(
                f"final_order has integers that are neither item ids nor indices from 0 to "
                f"{len(item_ids) - 1}. Pass a pinned item's id as text."
            )
        return False
    could_be_ids = any(map(_is_integer, item_ids)) and id_count > len(integers) / 2
    if could_be_ids and any(index_by_id.get(str(i), i) != i for i in integers):
        raise InvalidRequestError(
            "final_order is ambiguous: its integers are both item ids and candidate indices. "
            "Pass item_ids as text, and final_order as text for ids or as integers for indices."
        )
    return True


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer)
