"""Limits on connections that send no request. Uvicorn itself limits headers to 64 KiB."""

import asyncio
import resource
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_S = 10
_RESERVED_DESCRIPTORS = 128  # for reloads, metrics, and connections that are being closed
MAX_CONNECTIONS = min(4096, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _RESERVED_DESCRIPTORS)


class LimitedHttpProtocol(HttpToolsProtocol):
    """Closes a connection whose headers are late, and the longest idle one past MAX_CONNECTIONS.

    Uvicorn's `limit_concurrency` would refuse new requests instead, `/health` among them.
    """

    _idle: ClassVar[dict[LimitedHttpProtocol, None]] = {}  # an ordered set, oldest first
    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle[self] = None
        self._start_header_timer()
        if len(self.connections) > MAX_CONNECTIONS:
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            oldest.transport.abort()

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)  # this cancels the keep-alive timer
        if self in self._idle:
            self._start_header_timer()

    def on_headers_complete(self) -> None:
        self._leave_idle_state()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and self in self.connections:
            self._idle[self] = None
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._leave_idle_state()
        super().connection_lost(exc)

    def _start_header_timer(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(HEADER_TIMEOUT_S, self.transport.close)

    def _leave_idle_state(self) -> None:
        self._idle.pop(self, None)
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None
