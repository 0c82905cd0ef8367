"""The ASGI application of one worker: routes, authorisation and error responses."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec
import pydantic_core
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from safro.errors import InputError
from safro.http import metrics
from safro.http.options import ServerOptions
from safro.http.schemas import MAX_BODY_BYTES, ErrorResponse, RankRequest, build_openapi_document
from safro.http.service import RankService
from safro.ranker import Ranker

BODY_TIMEOUT_S = 10
_MAX_ERROR_CHARACTERS = 2000
_REQUEST_DECODER = msgspec.json.Decoder(RankRequest)


def create_app(options: ServerOptions, ranker: Ranker) -> ASGIApp:
    """Return an application that serves `ranker`, and reloads it on a timer."""
    service = RankService(options, ranker)
    token = options.token.get_secret_value().encode() if options.token else None
    openapi_document = build_openapi_document(requires_token=token is not None)

    async def post_rank(request: Request) -> Response:
        try:
            _authorize_request(request, token)
            body = await _read_body(request)
            start = time.perf_counter()
            response = _create_response(_rank_body(service, body))
            metrics.RANK_SECONDS.observe(time.perf_counter() - start)
        except HTTPException as error:
            response = await _render_error(request, error)
        except Exception:
            metrics.get_series(metrics.REQUESTS, 500).inc()
            raise
        metrics.get_series(metrics.REQUESTS, response.status_code).inc()
        return response

    async def get_health(request: Request) -> Response:
        return _create_response(service.get_health())

    def get_metrics(request: Request) -> Response:
        _authorize_request(request, token)
        return Response(metrics.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    async def get_openapi(request: Request) -> Response:
        _authorize_request(request, token)
        return JSONResponse(openapi_document)

    async def reload_periodically() -> None:
        while True:
            await asyncio.sleep(options.reload_interval_s)
            await asyncio.to_thread(service.reload_source)

    @asynccontextmanager
    async def manage_lifespan(app: Starlette) -> AsyncIterator[None]:
        task = asyncio.create_task(reload_periodically())
        yield
        task.cancel()

    router = Starlette(
        routes=[
            Route("/v1/rank", post_rank, methods=["POST"]),
            Route("/health", get_health),
            Route("/metrics", get_metrics),
            Route("/openapi.json", get_openapi),
        ],
        exception_handlers={HTTPException: _render_error},
        lifespan=manage_lifespan,
    )

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        """Call `post_rank` directly, because the router and its middleware add 5% to it."""
        is_rank = scope.get("path") == "/v1/rank" and scope["method"] == "POST"
        handler = await post_rank(Request(scope, receive)) if is_rank else router
        await handler(scope, receive, send)

    return handle_request


def _authorize_request(request: Request, token: bytes | None) -> None:
    if token is None:
        # Any web page that the user opens can send a request to a loopback address.
        if "origin" in request.headers:
            raise HTTPException(403, "A request with an Origin header needs a server with a token.")
        return
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(credentials.encode("latin-1"), token):
        message = "Send the server's token as `Authorization: Bearer TOKEN`."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def _read_body(request: Request) -> bytearray:
    body, declared_size = bytearray(), int(request.headers.get("content-length", 0))
    with suppress(TimeoutError):
        async with asyncio.timeout(BODY_TIMEOUT_S):
            while max(declared_size, len(body)) <= MAX_BODY_BYTES:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise TimeoutError
                body += message["body"]
                if not message["more_body"] and len(body) <= MAX_BODY_BYTES:
                    return body
            raise HTTPException(413, f"The body is over {MAX_BODY_BYTES} bytes.")
    detail = f"The whole body did not arrive within {BODY_TIMEOUT_S} s."
    raise HTTPException(408, detail, {"Connection": "close"})


def _rank_body(service: RankService, body: bytearray) -> msgspec.Struct:
    try:
        return service.rank_request(_decode_request(body))
    except (InputError, msgspec.ValidationError) as error:
        raise HTTPException(422, str(error)[:_MAX_ERROR_CHARACTERS]) from None
    except RecursionError:
        raise HTTPException(422, "context is nested too deeply.") from None


def _decode_request(body: bytearray) -> RankRequest:
    with suppress(ValueError, RecursionError):
        return _REQUEST_DECODER.decode(body)
    # The slower parser takes NaN and Infinity too, and tells bad JSON from a bad field.
    try:
        fields = pydantic_core.from_json(body)
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON: {error}") from None
    return msgspec.convert(fields, RankRequest)


def _create_response(body: msgspec.Struct, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


async def _render_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = _create_response(ErrorResponse(error=error.detail), error.status_code)
    response.headers.update(error.headers or {})
    return response
