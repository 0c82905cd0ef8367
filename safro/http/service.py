"""One worker's state: its Ranker, histories and decision log."""

import logging
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from safro.errors import InvalidRequestError, SettingsError
from safro.features import History
from safro.http import metrics
from safro.http.decision_log import DecisionLog
from safro.http.options import ServerOptions
from safro.http.schemas import HealthResponse, RankRequest, RankResponse
from safro.lake.manifest import Manifest
from safro.published_history import Histories
from safro.ranker import Ranker

logger = logging.getLogger(__name__)


class RankService:
    """`reload_source` may run in another thread than the other methods."""

    def __init__(self, options: ServerOptions, ranker: Ranker) -> None:
        self._options = options
        self._ranker = ranker
        self._log = DecisionLog(options.decision_log) if options.decision_log else None
        self._histories: Histories | None = None
        self._history_version: int | None = None
        self._reload_error: str | None = None
        self._load_histories()
        self._warm_up_ranker()

    def rank_request(self, request: RankRequest) -> RankResponse:
        """Return the decision for `request`, after queueing it for the decision log."""
        ts = request.ts or datetime.now(UTC)
        history: History | None = request.history
        if history is None and self._histories is not None and request.user_id is not None:
            history = self._histories.get(str(request.user_id))
        decision = self._ranker.rank(
            request.query,
            request.scores,
            request.context,
            history,
            request.explore,
            request.user_id,
            request.day or ts,
        )
        candidate_count = len(decision.order)
        if request.item_ids is not None and len(request.item_ids) != candidate_count:
            raise InvalidRequestError(
                f"item_ids has {len(request.item_ids)} ids for {candidate_count} candidates."
            )
        search_id = uuid.uuid4().hex if request.search_id is None else str(request.search_id)
        item_ids = request.item_ids or range(candidate_count)
        arguments: dict[str, Any] = {
            "ts": ts,
            "item_ids": item_ids,
            "search_id": search_id,
            "shown": request.shown,
        }
        record = decision.record(**arguments) if request.include_record else None
        if self._log and request.user_id is None:
            metrics.LOG_RECORDS.labels("no_user").inc()
        elif self._log:
            self._log.append_decision(decision, arguments)
        metrics.DECISIONS.labels(decision.model).inc()
        for objective in decision.missing_scores:
            metrics.MISSING_SCORES.labels(objective).inc()
        return RankResponse(
            objectives=list(decision.objectives),
            weights=decision.weights.tolist(),
            order=decision.order.tolist(),
            propensity=decision.propensity,
            model=decision.model,
            rollout=decision.rollout,
            greedy_weights=decision.greedy_weights.tolist(),
            missing_scores=decision.missing_scores,
            search_id=search_id,
            record=record,
        )

    def get_health(self) -> HealthResponse:
        """Return what is served."""
        return HealthResponse(
            model=self._ranker.model,
            rollout=self._ranker.rollout,
            objectives=list(self._ranker.objectives),
            is_stale=self._reload_error is not None,
        )

    def reload_source(self) -> None:
        """Follow the lake or bundle. After any failure the previous deployment keeps serving."""
        try:
            if self._ranker.reload():
                self._warm_up_ranker()
                metrics.RELOADS.labels("changed").inc()
                logger.info(f"Serving {self._ranker.model}, rollout {self._ranker.rollout}.")
            self._load_histories()
        except Exception as error:
            metrics.RELOADS.labels("failed").inc()
            if str(error) != self._reload_error:
                logger.error(f"Reload failed, still serving {self._ranker.model}: {error}")
            self._reload_error = str(error)
        else:
            self._reload_error = None

    def close(self) -> None:
        """Wait until the decision log is written."""
        if self._log:
            self._log.close()

    def _load_histories(self) -> None:
        if self._options.loads_histories:
            version = Manifest.read(self._options.source).tables.get("history")
            if version != self._history_version:
                self._histories = Histories.load(self._options.source)
                self._history_version = version

    def _warm_up_ranker(self) -> None:
        """Build the exploration table, unless the settings define no actions."""
        with suppress(SettingsError):
            self._ranker.rank("", [], explore=1.0)
