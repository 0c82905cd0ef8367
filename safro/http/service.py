"""One worker's state: its Ranker, histories and decision log."""

import asyncio
import logging
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from safro.decision import Decision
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
        """Return the decision for `request`, which is logged once the response is sent."""
        ts = datetime.now(UTC) if request.ts is None else _parse_time(request.ts)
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
        item_ids = range(len(decision.order)) if request.item_ids is None else request.item_ids
        decision.check_item_ids(item_ids)
        search_id = secrets.token_hex(16) if request.search_id is None else str(request.search_id)
        arguments: dict[str, Any] = {
            "ts": ts,
            "item_ids": item_ids,
            "search_id": search_id,
            "shown": min(request.shown, len(item_ids)),
        }
        record = decision.record(**arguments) if request.include_record else None
        # The event loop flushes the response first, and runs this before it can shut down.
        asyncio.get_running_loop().call_soon(self._log_decision, decision, arguments)
        return RankResponse(
            objectives=decision.objectives,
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
            objectives=self._ranker.objectives,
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

    def _log_decision(self, decision: Decision, record_arguments: dict[str, Any]) -> None:
        metrics.get_series(metrics.DECISIONS, decision.model).inc()
        for objective in decision.missing_scores:
            metrics.get_series(metrics.MISSING_SCORES, objective).inc()
        if self._log:
            outcome = self._log.append_decision(decision, **record_arguments)
            metrics.get_series(metrics.LOG_RECORDS, outcome).inc()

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


def _parse_time(text: str) -> datetime:
    with suppress(ValueError):
        if (time := datetime.fromisoformat(text.upper())).tzinfo:
            return time
    raise InvalidRequestError("ts must be ISO 8601 with a time zone: 2026-03-01T10:00:00Z.")
