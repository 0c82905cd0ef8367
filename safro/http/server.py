"""The supervisor process of `safro serve`: it binds the socket and runs Uvicorn workers."""

import gc
import ipaddress
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from safro.actions import Actions
from safro.errors import InputError, TransientError
from safro.http.connections import LimitedHttpProtocol
from safro.http.options import ServerOptions

if TYPE_CHECKING:
    from starlette.types import ASGIApp

logger = logging.getLogger(__name__)

_KEEP_ALIVE_S = 75  # above the 60 s after which common load balancers close an idle connection
# One worker tends to accept a client's whole pool. An idle one takes the next reconnection.
CONNECTION_MAX_AGE_S = 10
_SHUTDOWN_TIMEOUT_S = 15
_WORKER_TIMEOUT_S = 30
_MAX_RESTART_DELAY_S = 5


def resolve_address(host: str, has_token: bool) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Return the address to bind. Raise InputError if it is not loopback and there is no token."""
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise InputError(f"--host must be an IP address or localhost, not {host!r}.") from None
    if not (address.is_loopback or has_token):
        raise InputError(
            f"--host {host} is not a loopback address, so it needs a token. "
            "Set SAFRO_TOKEN, or pass --token-file."
        )
    return address


def run_server(options: ServerOptions) -> None:
    """Serve until SIGINT or SIGTERM, then finish the requests in progress."""
    address = resolve_address(options.host, options.token is not None)
    model = options.load_ranker().model  # an unusable source fails here, with its own error
    if options.fusion:
        Actions(options.fusion)  # and so do settings that leave nothing to explore
    if options.decision_log:
        os.makedirs(options.decision_log, exist_ok=True)
        tempfile.TemporaryFile(dir=options.decision_log).close()  # fail now if it is read-only
    config = uvicorn.Config(
        partial(_create_worker_app, options),
        factory=True,
        workers=options.worker_count,
        loop="uvloop",
        http=LimitedHttpProtocol,
        ws="none",
        lifespan="on",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_connection_max_age=CONNECTION_MAX_AGE_S if options.worker_count > 1 else None,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
        timeout_worker_healthcheck=_WORKER_TIMEOUT_S,
    )
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with (
        socket.create_server((str(address), options.port), family=family) as listener,
        tempfile.TemporaryDirectory(prefix="safro-metrics-") as metrics_directory,
    ):
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_directory
        host = address if address.version == 4 else f"[{address}]"
        supervisor = Multiprocess(config, sockets=[listener])
        logger.info(f"Serving {model} at http://{host}:{listener.getsockname()[1]}")
        supervisor.run()
    if any(process.exitcode == STARTUP_FAILURE for process in supervisor.processes):
        raise TransientError("A worker failed to start; its error is above.")


def _create_worker_app(options: ServerOptions) -> ASGIApp:
    logging.basicConfig(level=logging.INFO, format="worker %(process)d: %(message)s")
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    started_marker = Path(os.environ["PROMETHEUS_MULTIPROC_DIR"], "started")
    try:
        ranker = options.load_ranker()
        from safro.http.app import create_app  # this import leaves a metrics file for the process

        app = create_app(options, ranker)
    except Exception as error:
        logger.error(f"Cannot start: {error}")
        if not started_marker.exists():
            raise SystemExit(STARTUP_FAILURE) from None  # this exit code stops the supervisor
        time.sleep(min(options.reload_interval_s, _MAX_RESTART_DELAY_S))
        raise SystemExit(1) from None
    started_marker.touch()
    gc.freeze()  # a full collection of the imported modules would stall a request
    return app


def _exit_with_supervisor() -> None:
    """Stop this worker if the supervisor is killed, so that the port is released."""
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        os.kill(os.getpid(), signal.SIGTERM)
