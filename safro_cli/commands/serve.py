"""`safro serve`."""

import os
from typing import TextIO

import click


@click.command()
@click.option("--lake", metavar="DIR", help="Serve what this lake's rollout state names.")
@click.option("--bundle", metavar="DIR", help="Serve what `safro bundle` wrote here.")
@click.option(
    "--config", metavar="FILE", help="Before there is a lake: serve this file's [fusion] weights."
)
@click.option(
    "--model",
    metavar="RUN",
    help='With --lake: a run id, "latest" or "production". A run that the lake does not serve '
    "expires unless it is in retention.pinned_runs.",
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="ADDRESS",
    help="Any address but loopback needs a token.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="0 takes a free port.",
)
@click.option(
    "--workers", type=click.IntRange(1, 256), default=1, show_default=True, help="Processes."
)
@click.option(
    "--token-file",
    type=click.File(encoding="utf-8"),
    help="A file with the bearer token that requests must send.  [default: $SAFRO_TOKEN]",
)
@click.option(
    "--reload-interval",
    type=click.FloatRange(min=0.05),
    default=5.0,
    show_default=True,
    metavar="SECONDS",
    help="How often to check for a promotion, rollout step or rollback.",
)
@click.option(
    "--decision-log",
    metavar="DIR",
    help="Append each decision to files in this local directory, for `safro label`.",
)
@click.option(
    "--histories",
    is_flag=True,
    help="With --lake: look up `history` by `user_id`. Each worker holds every user in memory.",
)
def serve(
    lake: str | None,
    bundle: str | None,
    config: str | None,
    model: str | None,
    host: str,
    port: int,
    workers: int,
    token_file: TextIO | None,
    reload_interval: float,
    decision_log: str | None,
    histories: bool,
) -> None:
    """Rank requests over HTTP: POST /v1/rank."""
    from pydantic import SecretStr

    from safro.fusion_settings import FusionSettings
    from safro.http.options import ServerOptions
    from safro.http.server import run_server
    from safro.lake import storage

    sources = [source for source in (lake, bundle, config) if source]
    if len(sources) != 1:
        raise click.UsageError("Pass one of --lake, --bundle and --config.")
    if not lake and (model or histories):
        raise click.UsageError("--model and --histories need --lake.")
    token = (token_file.read() if token_file else os.getenv("SAFRO_TOKEN", "")).strip()
    if token_file and not token:
        raise click.UsageError(f"--token-file {token_file.name} is empty.")
    decision_log = decision_log and storage.resolve_location(decision_log)
    if decision_log and storage.is_remote(decision_log):
        raise click.UsageError(f"--decision-log must be a local directory, not {decision_log}.")
    options = ServerOptions(
        source=storage.resolve_location(sources[0]),
        is_bundle=bool(bundle),
        fusion=FusionSettings.read_config(config) if config else None,
        model=model,
        host=host,
        port=port,
        worker_count=workers,
        reload_interval_s=reload_interval,
        token=SecretStr(token) if token else None,
        decision_log=decision_log,
        loads_histories=histories,
    )
    run_server(options)
